"""Ollama's requests to a model, and their `options`."""

import functools
import logging
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from openllm.embedding import Kind
from openllm.llm.ollama import OPTION_FIELDS, OPTIONS_ELSEWHERE, generation_fields
from openllm.server.exchange import Exchange
from openllm.server.http.body import Body, ImageData, Integer, Items, Refusals
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.models import KeepAlive
from openllm.server.http.dialects.ollama.messages import Message, read_context
from openllm.server.http.dialects.translation import Effort
from openllm.server.limits import MAX_LOGPROBS, MAX_MESSAGES, MAX_REPLY_ENTRIES
from openllm_core.exceptions import ValidationError
from openllm_core.generation import GenerationConfig

logger = logging.getLogger("openllm.server")

_RETIRED = ("numa", "low_vram", "f16_kv", "logits_all", "vocab_only", "use_mlock", "embedding_only", "penalize_newline")
"""Ollama's clients still send these, and Ollama no longer reads them."""
_ONLY_FOR_MIROSTAT = ("mirostat_tau", "mirostat_eta")


class Options(Body):
    """Any other generation setting of OpenLLM's may be given too, by its own name."""

    refused = (
        ("mirostat", (0,)),
        ("tfs_z", (1,)),
        *((name, (1,)) for name in ("n", "num_return_sequences")),
        *((name, ()) for name in ("logprobs", "prompt_logprobs")),
    )

    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: Integer | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Integer | None = None
    stop: Items[str] | None = None
    stop_token_ids: Items[int] | None = None
    num_predict: Integer | None = None
    """The most tokens to generate. Below 0 there is no limit, and 0 is the server's default."""
    num_ctx: Integer = 0
    """It never reloads a model. With `truncate`, the input is cut to fit it."""
    num_keep: Integer = 4
    """With `truncate`, so many of a raw prompt's first tokens stay."""

    @property
    def limit(self) -> int | None:
        return MAX_REPLY_ENTRIES if (self.num_predict or 0) < 0 else self.num_predict or None

    def generation_options(self) -> dict[str, Any]:
        known = {*Options.model_fields, *GenerationConfig.keywords(), *dict(self.refused)}
        if unknown := self.model_fields_set - {*known, *OPTIONS_ELSEWHERE, *_RETIRED, *_ONLY_FOR_MIROSTAT}:
            _warn_once(", ".join(sorted(unknown))[:200])
        own = self.given(*GenerationConfig.keywords().difference(OPTION_FIELDS))
        return own | generation_fields(self.given(*Options.model_fields) | {"num_predict": self.limit})


@functools.lru_cache(maxsize=64)
def _warn_once(names: str) -> None:
    logger.warning("Ignoring the options %a of a request, which Ollama does not know either.", names)


class ModelRequest(Body):
    model: str | None = None
    options: Options = Field(default_factory=Options)
    keep_alive: KeepAlive | None = None
    """Seconds, or a text such as `5m`. With 0 the model leaves after the request, and with less only for another."""
    truncate: bool = False
    """Shorten an input that is too long, where otherwise it is refused."""
    cache_salt: str | None = None

    def check_is_empty(self, own_field: str) -> None:
        """A text in another route's field must not pass for a request that only loads the model."""
        for name in ("messages", "prompt", "input"):
            if (self.model_extra or {}).get(name):
                raise ValidationError(f"This route reads {own_field}, and not {name}.", param=name)

    async def use(self, exchange: Exchange, kind: Kind | None) -> str | None:
        """Wait for the model. The result is the adapter that the request names."""
        return await exchange.use(self.model, kind, keep_alive=self.keep_alive)


class ReplyRequest(ModelRequest):
    refused: ClassVar[Refusals] = (("template", ("",)), ("shift", (False,)), ("_debug_render_only", (False,)))

    stream: bool = True
    format: Literal["", "json"] | JsonObject = ""
    """`json`, or a JSON schema."""
    think: bool | Effort | None = None
    """Unset, a model that can think does."""
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)] = 0

    @property
    def asks_for_thoughts(self) -> bool:
        return self.think not in (None, False, "none")


class OllamaChatRequest(ReplyRequest):
    messages: Annotated[Items[Message], Field(max_length=MAX_MESSAGES)] = Field(default_factory=list)
    """With none, the model is only loaded, or with a `keep_alive` of 0 unloaded."""
    tools: Items[JsonObject] = Field(default_factory=list)


class OllamaGenerateRequest(ReplyRequest):
    refused = (*ReplyRequest.refused, *((name, (0,)) for name in ("width", "height", "steps")))

    prompt: str = ""
    """With none and no suffix, the model is only loaded, or with a `keep_alive` of 0 unloaded."""
    suffix: str = ""
    """The reply fills the gap between the prompt and this."""
    images: Items[ImageData] = Field(default_factory=list)
    """As in a message of /api/chat."""
    system: str = ""
    context: Items[int] = Field(default_factory=list)
    """That of the last reply, to go on with its conversation."""
    raw: bool = False
    """The prompt meets no template."""

    def history(self) -> list[JsonObject]:
        """What comes before the prompt."""
        earlier = read_context(self.context)
        if not self.system:
            return earlier
        return [{"role": "system", "content": self.system}, *(each for each in earlier if each["role"] != "system")]

    def check_untemplated(self) -> None:
        needs = {"system": self.system, "context": self.context, "images": self.images, "think": self.asks_for_thoughts}
        for name, value in needs.items():
            if value:
                message = f"{name} needs the chat template, which a request with raw or suffix skips: leave it out."
                raise ValidationError(message, param=name)
