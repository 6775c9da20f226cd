"""What OpenAI's chat and completion requests share, with vLLM's and llama-server's extensions, and their `usage`."""

import time
from typing import Annotated, Any

from pydantic import AfterValidator, Field
from typing_extensions import TypedDict

from openllm.llm.ollama import generation_fields
from openllm.server.exchange import Exchange
from openllm.server.http.body import Body, Integer, Items
from openllm.server.limits import MAX_REPLY_ENTRIES
from openllm_core.backend import Constraint
from openllm_core.exceptions import ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.schemas import Usage

LEAST_LOGPROB = -9999.0
"""What OpenAI writes for an impossible token, since JSON has no infinity."""

_GUIDED = ("guided_json", "guided_regex", "guided_choice", "guided_grammar")

NO_LIMIT = -1
RANDOM_SEED = -1


def _not_zero(limit: int) -> int:
    if not limit:
        raise ValueError(f"a limit is at least 1, or {NO_LIMIT} for none")
    return limit


Limit = Annotated[Integer, Field(ge=NO_LIMIT), AfterValidator(_not_zero)]


class StreamOptions(Body):
    include_usage: bool = False


class StructuredOutputs(Body):
    """Exactly one of these."""

    refused = (("structural_tag", ()), ("whitespace_pattern", ()), ("disable_additional_properties", (False,)))

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None

    def response_format(self) -> object:
        formats: list[object] = [
            {"type": kind, kind: value} for kind, value in self.given("regex", "choice", "grammar").items()
        ]
        if self.json_object:
            formats.append({"type": "json_object"})
        if isinstance(self.json_schema, str):
            formats.append(Constraint("json_schema", self.json_schema))
        elif self.json_schema is not None:
            formats.append(schema_format(self.json_schema))
        if len(formats) != 1:
            message = "structured_outputs needs exactly one of json, json_object, regex, choice and grammar."
            raise ValidationError(message, param="structured_outputs")
        return formats[0]


class SamplingRequest(Body):
    """Any other generation setting of OpenLLM's may be given too, by its own name."""

    refused = (
        ("allowed_token_ids", ()),
        ("bad_words", ([],)),
        ("include_stop_str_in_output", (False,)),
        ("logits_processors", ([],)),
        ("priority", (0,)),
        ("prompt_embeds", ()),
        ("prompt_logprobs", ()),
        ("truncate_prompt_tokens", ()),
        *((name, ()) for name in _GUIDED),
    )

    model: str | None = None
    """The model's id, a served name or an adapter's name. Unset, the server's default."""
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: Integer | None = None
    seed: Integer | None = None
    """-1 is the same as none."""
    stop: str | Items[str] | None = None
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: Annotated[Integer, Field(ge=0)] | None = None
    ignore_eos: bool | None = None
    stop_token_ids: Items[int] | None = None
    skip_special_tokens: bool | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str | None = None
    """Only requests with the same salt, and the same API key, share a cached prefix."""
    grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    n_predict: Limit | None = None
    """llama-server's name for `max_tokens`."""
    repeat_penalty: Annotated[float, Field(gt=0)] | None = None
    """llama-server's name for `repetition_penalty`."""
    repeat_last_n: Annotated[Integer, Field(ge=-1)] | None = None
    """How many of the last tokens that counts. -1 is all."""

    @property
    def wants_usage(self) -> bool:
        return self.stream_options is not None and self.stream_options.include_usage

    @property
    def limit(self) -> int | None:
        """The most tokens to generate, by the dialect's own field. On a chat route it need not fit the context."""
        return self.n_predict

    def sampling_options(self) -> dict[str, Any]:
        options = self.given(*GenerationConfig.keywords()) | self._format_option()
        if self.seed == RANDOM_SEED:
            del options["seed"]
        options = generation_fields(self.given("repeat_penalty", "repeat_last_n")) | options
        if self.limit is not None:
            options["max_tokens"] = MAX_REPLY_ENTRIES if self.limit == NO_LIMIT else self.limit
        return options

    def _format_option(self) -> dict[str, object]:
        formats: dict[str, object] = {}
        match self.response_format:
            case None | {"type": "text"}:
                pass
            case {"type": "json_object" | "json_schema", "schema": schema} if schema is not None:
                formats["response_format"] = schema_format(schema or {"type": "object"})
            case _:
                formats["response_format"] = self.response_format
        if self.structured_outputs is not None:
            formats["structured_outputs"] = self.structured_outputs.response_format()
        if self.grammar:
            formats["grammar"] = {"type": "grammar", "grammar": self.grammar}
        if self.json_schema is not None:
            formats["json_schema"] = schema_format(self.json_schema)
        if len(formats) > 1:
            first, second, *_ = formats
            raise ValidationError(f"{first} and {second} both shape the reply: give one.", param=second)
        return {"response_format": formats.popitem()[1]} if formats else {}


def schema_format(schema: object) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


class Head(TypedDict):
    id: str
    created: int
    model: str


def reply_head(prefix: str, exchange: Exchange) -> Head:
    return {"id": f"{prefix}-{exchange.id}", "created": int(time.time()), "model": exchange.model_name}


class PromptTokensDetails(TypedDict):
    cached_tokens: int


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


def usage_reply(usage: Usage) -> CompletionUsage:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


def token_text(token: bytes) -> str:
    """A token that is only part of a character is spelt out, as OpenAI does, so that no two look alike."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
