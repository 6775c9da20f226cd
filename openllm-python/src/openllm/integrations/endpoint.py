"""What differs between a model in this process and a served one."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import Any, NamedTuple, Protocol

import attrs

from openllm.llm.llm import LLM
from openllm.text.templates.messages import Message
from openllm.text.templates.tools import Tool
from openllm_core.exceptions import NotFoundError
from openllm_core.schemas import ChatOutput, GenerationOutput

Options = Mapping[str, Any]
"""The keywords of the `LLM` method that does the work."""


class Description(NamedTuple):
    names: Sequence[str]
    """What the base model answers to. The first is its name in replies."""
    adapters: Sequence[str]
    context_length: int
    max_new_tokens: int | None


class Endpoint(Protocol):
    """Its plain methods may block for long: they load the model, or ask the server."""

    @property
    def label(self) -> str:
        """What tells it from another, known without loading or asking."""

    def for_model(self, name: str) -> "Endpoint":
        """The one that asks the model of this name, where there are several."""

    def describe(self) -> Description: ...

    def embedding_model_id(self) -> str: ...

    def render_chat(self, messages: Sequence[Message], adapter: str | None) -> str: ...

    def tokenize(self, text: str) -> list[int]:
        """The text's own tokens, without BOS."""

    def tokenize_chat(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None, adapter: str | None
    ) -> list[int]: ...

    def generate(self, prompt: str, options: Options) -> AsyncGenerator[GenerationOutput, None]: ...

    def chat(self, messages: Sequence[Message], options: Options) -> AsyncGenerator[ChatOutput, None]: ...

    async def embed(self, texts: Sequence[str], options: Options) -> list[list[float]]: ...


@attrs.frozen
class InProcess:
    _llm: LLM

    @property
    def label(self) -> str:
        return self._llm.model_id

    def for_model(self, name: str) -> "InProcess":
        return self

    def describe(self) -> Description:
        llm = self._llm
        context_length = llm.context_length  # First, since the config has the checkpoint's defaults only after it.
        limit = llm.config.generation_config.max_new_tokens
        return Description([llm.model_id], [*llm.adapters], context_length, limit)

    def embedding_model_id(self) -> str:
        return self._llm.embedding_model_id

    def render_chat(self, messages: Sequence[Message], adapter: str | None) -> str:
        return self._llm.render_chat(messages, adapter_name=adapter)

    def tokenize(self, text: str) -> list[int]:
        return self._llm.tokenize(text, add_special_tokens=False)

    def tokenize_chat(
        self, messages: Sequence[Message], tools: Sequence[Tool] | None, adapter: str | None
    ) -> list[int]:
        return self._llm.tokenize_chat(messages, tools=tools, adapter_name=adapter)

    async def generate(self, prompt: str, options: Options) -> AsyncGenerator[GenerationOutput, None]:
        # Not `agenerate_iterator`: a subclass's hooks all apply, as they do when it is served.
        async with aclosing(await self._llm.open_generation(prompt, **options)) as stream:
            async for delta in stream:
                yield delta

    def chat(self, messages: Sequence[Message], options: Options) -> AsyncGenerator[ChatOutput, None]:
        return self._llm.achat_iterator(messages, **options)

    async def embed(self, texts: Sequence[str], options: Options) -> list[list[float]]:
        options = dict(options)
        if (model := options.pop("model", None)) and model not in (self._llm.model_id, self.embedding_model_id()):
            raise NotFoundError(f"The model {model!r} is not loaded: leave `model` out.")
        return (await self._llm.aembeddings(texts, **options)).embeddings
