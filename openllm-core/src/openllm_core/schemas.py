"""What goes into and comes out of a model. Outputs are made once a token, so constructors check nothing."""

import json
from collections.abc import Mapping
from typing import Any, Literal, Self

import attrs
import cattrs

from openllm_core.backend import FinishReason, Logprobs
from openllm_core.exceptions import ValidationError

ChatFinishReason = Literal["stop", "length", "tool_calls"]

_converter = cattrs.Converter()
_converter.register_structure_hook_func(lambda annotation: annotation == str | list[str] | None, lambda stop, _: stop)


@attrs.define
class Schema:
    """A record that converts to and from JSON."""

    def model_dump(self) -> dict[str, Any]:
        """Every field, as plain dicts and lists."""
        dumped: dict[str, Any] = _converter.unstructure(self)
        return dumped

    def model_dump_json(self) -> str:
        return json.dumps(self.model_dump(), separators=(",", ":"))

    @classmethod
    def model_validate(cls, data: Mapping[str, Any]) -> Self:
        """Rebuild one from its dump or its parsed JSON. Unknown keys are ignored."""
        try:
            return _converter.structure(data, cls)
        except cattrs.BaseValidationError as error:
            raise ValidationError(f"Not a {cls.__name__}: {'; '.join(cattrs.transform_error(error))}.") from error


@attrs.define
class GenerationInput(Schema):
    """The body of a native generation request."""

    prompt: str
    llm_config: dict[str, Any] = attrs.Factory(dict)
    """Some or all settings, flat or with a nested `generation_config`."""
    stop: str | list[str] | None = None
    adapter_name: str | None = None


@attrs.define
class CompletionChunk(Schema):
    """One choice of a generation: all of it, or in a stream what is new."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float = 0.0
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    stop_reason: str | None = None
    """The stop string that ended it, if one did."""


@attrs.define
class GenerationOutput(Schema):
    """The choices that continue one prompt."""

    prompt: str
    finished: bool
    outputs: list[CompletionChunk]
    prompt_token_ids: list[int] | None = None
    prompt_logprobs: list[Logprobs | None] | None = None
    request_id: str = ""
    num_cached_tokens: int = 0
    """How many of the prompt's tokens came from the prefix cache."""


@attrs.define
class Usage(Schema):
    """A request's token counts. The prompt counts once, however many choices there are."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@attrs.define
class ToolCall(Schema):
    """A call that the model asks for. In a stream, the pieces with one index make one call."""

    index: int
    id: str
    name: str
    arguments: str
    """JSON text."""


@attrs.define
class TextToken(Schema):
    token_id: int
    utf8: list[int]
    """The bytes that it adds to the text: all of its own, unless the text begins or ends within it."""
    logprobs: Logprobs


@attrs.define
class ChatOutput(Schema):
    """One choice of a chat reply: all of it, or in a stream what is new."""

    text: str = ""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = attrs.Factory(list)
    parsed: Any = None
    """The reply as an object, when a `response_format` asked for one."""
    finish_reason: ChatFinishReason | None = None
    usage: Usage | None = None
    index: int = 0
    token_ids: list[int] = attrs.Factory(list)
    logprobs: list[Logprobs] | None = None
    stop_reason: str | None = None
    text_logprobs: list[TextToken] = attrs.Factory(list)
    """With `logprobs`, the tokens of `text` alone."""

    def model_dump(self) -> dict[str, Any]:
        dumped = super().model_dump()
        if hasattr(self.parsed, "model_dump"):
            dumped["parsed"] = self.parsed.model_dump(mode="json")
        return dumped


@attrs.define
class EmbeddingsOutput(Schema):
    """A vector for each input, in the inputs' order."""

    embeddings: list[list[float]]
    num_tokens: int


@attrs.define
class RerankResult(Schema):
    """How well the document at `index` answers the query."""

    index: int
    relevance_score: float


@attrs.define
class RerankOutput(Schema):
    """A result for each document, the best first."""

    results: list[RerankResult]
    num_tokens: int


@attrs.define
class MetadataOutput(Schema):
    """What a server serves."""

    model_id: str
    model_name: str
    """A name that `AutoConfig.for_model` accepts."""
    backend: str
    timeout: float
    configuration: str
    """The `LLMConfig`, as JSON."""
    supports_embeddings: bool = False
    tag: str = ""
    """The served version's tag in the store. It ends with a hub model's commit."""
    runner: str = ""
    """How the `pt` backend computes a step: fused, paged or plain."""
    supports_images: bool = False
    """Whether its messages may hold images."""
