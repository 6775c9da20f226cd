"""LlamaIndex's language model."""

from collections.abc import AsyncGenerator, Callable, Generator, Sequence
from contextlib import aclosing, closing
from typing import Any, TypeVar

from llama_index.core.base.llms.generic_utils import messages_to_prompt as default_messages_to_prompt
from llama_index.core.base.llms.types import (
    ChatMessage,
    ChatResponse,
    ChatResponseAsyncGen,
    ChatResponseGen,
    CompletionResponse,
    CompletionResponseAsyncGen,
    CompletionResponseGen,
    LLMMetadata,
)
from llama_index.core.llms import CustomLLM
from llama_index.core.llms.callbacks import llm_chat_callback, llm_completion_callback
from llama_index.core.llms.llm import default_completion_to_prompt

from openllm.integrations.connection import Prompt
from openllm.integrations.endpoint import Options
from openllm.integrations.fields import STRICT, Generating
from openllm.integrations.llama_index.messages import Responses, to_dict
from openllm.integrations.llama_index.tools import ToolCalling
from openllm_core.schemas import ChatOutput

T = TypeVar("T")

_NO_LIMIT = -1
"""LlamaIndex's word for it. It then leaves its default room for the answer."""


class OpenLLM(Generating, ToolCalling, CustomLLM):
    """Answers with `llm`, or with the server at `address`."""

    model_config = STRICT

    @classmethod
    def class_name(cls) -> str:
        return "OpenLLM"

    @property
    def metadata(self) -> LLMMetadata:
        """The first look at it loads the model, or asks the server."""
        options = self._options_with({})
        description = self._connection.describe(options)
        return LLMMetadata(
            context_window=description.context_length,
            num_output=options.get("max_new_tokens") or description.max_new_tokens or _NO_LIMIT,
            is_chat_model=self._connection.has_chat_template(options),
            is_function_calling_model=True,
            model_name=self._connection.model_name(options),
        )

    def tokenize(self, text: str) -> list[int]:
        """For `Settings.tokenizer`, so that LlamaIndex counts the model's tokens and not OpenAI's."""
        return self._endpoint.tokenize(text)

    @llm_completion_callback()
    def complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        """A chat model gets the prompt as a user's message. One that is `formatted` is continued as it is."""
        reply = self._connection.reply(self._for_text(prompt, formatted), self._options_with(kwargs))
        return Responses().completion(reply)

    @llm_completion_callback()
    async def acomplete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponse:
        reply = await self._connection.areply(self._for_text(prompt, formatted), self._options_with(kwargs))
        return Responses().completion(reply)

    @llm_completion_callback()
    def stream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponseGen:
        return self._responses(self._for_text(prompt, formatted), kwargs, Responses().completion)

    @llm_completion_callback()
    async def astream_complete(self, prompt: str, formatted: bool = False, **kwargs: Any) -> CompletionResponseAsyncGen:
        return self._aresponses(self._for_text(prompt, formatted), kwargs, Responses().completion)

    @llm_chat_callback()
    def chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return Responses().chat(self._connection.reply(self._for_chat(messages), self._options_with(kwargs)))

    @llm_chat_callback()
    async def achat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponse:
        return Responses().chat(await self._connection.areply(self._for_chat(messages), self._options_with(kwargs)))

    @llm_chat_callback()
    def stream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseGen:
        return self._responses(self._for_chat(messages), kwargs, Responses().chat)

    @llm_chat_callback()
    async def astream_chat(self, messages: Sequence[ChatMessage], **kwargs: Any) -> ChatResponseAsyncGen:
        return self._aresponses(self._for_chat(messages), kwargs, Responses().chat)

    def _for_text(self, prompt: str, formatted: bool) -> Prompt:
        if formatted:
            return prompt
        if self.completion_to_prompt and self.completion_to_prompt is not default_completion_to_prompt:
            return self.completion_to_prompt(prompt)
        has_template = self._connection.has_chat_template(self._options_with({}))
        return [{"role": "user", "content": prompt}] if has_template else prompt

    def _for_chat(self, messages: Sequence[ChatMessage]) -> Prompt:
        if self.messages_to_prompt and self.messages_to_prompt is not default_messages_to_prompt:
            return self.messages_to_prompt(messages)
        return [to_dict(message) for message in messages]

    def _responses(self, prompt: Prompt, call: Options, add: Callable[[ChatOutput], T]) -> Generator[T, None, None]:
        with closing(self._connection.stream(prompt, self._options_with(call))) as deltas:
            yield from map(add, deltas)

    async def _aresponses(
        self, prompt: Prompt, call: Options, add: Callable[[ChatOutput], T]
    ) -> AsyncGenerator[T, None]:
        async with aclosing(self._connection.astream(prompt, self._options_with(call))) as deltas:
            async for delta in deltas:
                yield add(delta)
