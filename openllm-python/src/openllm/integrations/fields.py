"""The settings that the adapters share. Both frameworks build on pydantic, so these are base classes."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SecretStr, model_validator

from openllm.integrations.connection import Connection
from openllm.integrations.endpoint import Endpoint, InProcess, Options
from openllm.integrations.remote import Remote
from openllm.llm import blocking
from openllm.llm.llm import LLM
from openllm_client.options import DEFAULT_MAX_RETRIES, DEFAULT_TIMEOUT
from openllm_core.exceptions import UnsupportedError, ValidationError
from openllm_core.generation import GenerationConfig
from openllm_core.json_schemas import closed

STRICT = ConfigDict(extra="forbid", arbitrary_types_allowed=True, hide_input_in_errors=True)
"""For each adapter, since the frameworks' own classes would let a misspelt keyword pass."""

_NUM_TEXTS_AT_ONCE = 256
"""Well within a server's caps on the inputs and the size of one request."""


class Connected(BaseModel):
    model_config = STRICT

    llm: LLM | None = Field(default=None, exclude=True, frozen=True)
    """A model in this process. It stays the caller's to close."""
    address: str | None = Field(default=None, frozen=True)
    """A server's. With no `llm` either, OPENLLM_ENDPOINT or else localhost:3000."""
    api_key: SecretStr | str | None = Field(default=None, exclude=True, frozen=True, repr=False)
    timeout: float = Field(default=DEFAULT_TIMEOUT, frozen=True)
    max_retries: int = Field(default=DEFAULT_MAX_RETRIES, frozen=True)

    _connection: Connection = PrivateAttr()

    @model_validator(mode="after")
    def _connect(self) -> Self:
        if hasattr(self, "_connection"):
            return self  # pydantic validates an adapter again when it becomes a field of another model.
        if self.llm is None:
            api_key = self.api_key.get_secret_value() if isinstance(self.api_key, SecretStr) else self.api_key
            self._connection = Connection(Remote(self.address, self.timeout, api_key, self.max_retries))
        elif self.address is None:
            self._connection = Connection(InProcess(self.llm))
        else:
            raise ValidationError("llm and address each say where the model is: give one.", param="address")
        return self

    @property
    def location(self) -> str:
        """The id of `llm`, or the server's URL."""
        return self._connection.endpoint.label

    def __deepcopy__(self, memo: dict[int, Any] | None = None) -> Self:
        """A copy talks to the same model."""
        shared = {id(part): part for part in (self.llm, self._connection)}
        return super().__deepcopy__({**(memo or {}), **shared})

    def __getstate__(self) -> dict[str, Any]:
        # LlamaIndex's own version would drop `llm`, and the copy would quietly call a server.
        if self.llm is not None:
            raise UnsupportedError("An LLM cannot go to another process: serve it, and pass address.", param="llm")
        return {name: getattr(self, name) for name in self.model_fields_set}

    def __setstate__(self, state: dict[str, Any]) -> None:
        type(self).__init__(self, **state)


class Generating(Connected):
    model: str | None = None
    """One of a server's models, or an adapter. Unset, the default model."""
    temperature: float | None = None
    max_tokens: int | None = None
    stop: list[str] | str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    """Defaults for any other keyword of a call, such as `top_p`, `seed` or `chat_template_kwargs`."""

    @model_validator(mode="after")
    def _check_defaults(self) -> Self:
        self._options_with({})
        return self

    @property
    def _endpoint(self) -> Endpoint:
        return self._connection.endpoint_for(self._options_with({}))

    def _options_with(self, call: Options) -> dict[str, Any]:
        """A call's keywords over the fields. What neither sets keeps the model's own default."""
        own = {"model": self.model, "temperature": self.temperature, "max_tokens": self.max_tokens, "stop": self.stop}
        options = _canonical(self.options) | _canonical(own) | _canonical(call)
        if options.setdefault("n", 1) != 1:
            raise UnsupportedError("An adapter gives one reply a call: leave n out, and call it again.", param="n")
        for name in options.keys() & {"logprobs", "prompt_logprobs"}:
            raise UnsupportedError(f"An adapter does not return {name}: use LLM.generate.", param=name)
        return options


class Embedding(Connected):
    model: str | None = None
    """One of a server's embedders. Unset, the default one."""
    truncate: bool = False
    """Cut a text that is too long, where otherwise it is refused."""
    dimensions: int | None = None
    query_prompt_name: str | None = "query"
    document_prompt_name: str | None = "document"
    """Which of the checkpoint's prompts go before a query and before a document. Most add nothing for these two."""

    def _vectors(self, texts: Sequence[str], prompt_name: str | None) -> list[list[float]]:
        return blocking.run(self._avectors(texts, prompt_name))

    async def _avectors(self, texts: Sequence[str], prompt_name: str | None) -> list[list[float]]:
        if isinstance(texts, str):
            raise ValidationError("texts must be a list of strings, not one string.", param="texts")
        options = {"prompt_name": prompt_name, "truncate": self.truncate, "dimensions": self.dimensions}
        options |= {"model": self.model} if self.model else {}
        vectors = []
        for start in range(0, len(texts), _NUM_TEXTS_AT_ONCE):
            vectors += await self._connection.endpoint.embed(texts[start : start + _NUM_TEXTS_AT_ONCE], options)
        return vectors


def json_schema_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    """The `response_format` for an object with the listed keys and no others."""
    return {"type": "json_schema", "json_schema": {"name": "reply", "schema": closed(schema)}}


def _canonical(options: Options) -> dict[str, Any]:
    """Those that are set, as plain data and under their own names, so that `max_new_tokens` replaces `max_tokens`."""
    others = {name: value for name, value in options.items() if value is not None}
    generation = {name: others.pop(name) for name in GenerationConfig.keywords() & others.keys()}
    if isinstance(shape := others.get("response_format"), type) and issubclass(shape, BaseModel):
        others["response_format"] = json_schema_format(shape.model_json_schema())
    return GenerationConfig.checked(generation) | others
