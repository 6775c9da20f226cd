"""LangChain's chat model."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing
from typing import Any

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LangSmithParams, LanguageModelInput
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable
from langchain_core.tools import BaseTool
from langchain_core.utils.function_calling import convert_to_openai_tool

from openllm.integrations.endpoint import Options
from openllm.integrations.fields import STRICT
from openllm.integrations.langchain.base import LanguageModel
from openllm.integrations.langchain.messages import to_chunk, to_conversation, to_message
from openllm.integrations.langchain.structured import Method, Schema, plan_structure, with_parser
from openllm_core.schemas import ChatOutput

Tool = Schema | Callable[..., Any] | BaseTool


class ChatOpenLLM(LanguageModel, BaseChatModel):
    """Answers a conversation with `llm`, or with the server at `address`."""

    model_config = STRICT

    streaming: bool = False
    """If true, `invoke` too tells the callbacks of each token."""

    @property
    def _llm_type(self) -> str:
        return "openllm-chat"

    def bind_tools(
        self,
        tools: Sequence[Tool],
        *,
        tool_choice: str | bool | dict[str, Any] | None = None,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """`tool_choice` is `auto`, `none`, `any` (also `required` or True), a tool's name, or OpenAI's dict."""
        functions = [convert_to_openai_tool(tool, strict=strict) for tool in tools]
        return self.bind(tools=functions, tool_choice=_tool_choice(tool_choice), **kwargs)

    def with_structured_output(
        self,
        schema: Schema | None = None,
        *,
        method: Method = "function_calling",
        include_raw: bool = False,
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Give an instance for a pydantic class, and otherwise a dict. `kwargs` are keywords of each call.

        Every method enforces the schema, whatever `strict` is. Only `function_calling` also shows it to the model.
        """
        request, parser = plan_structure(schema, method)
        # A default stop string would cut an answer that must be whole.
        return with_parser(self.bind(**{"stop": [], **request, **kwargs}), parser, include_raw)

    def get_num_tokens_from_messages(self, messages: list[BaseMessage], tools: Sequence[Any] | None = None) -> int:
        """The length of the prompt that they become, template and all."""
        if not messages:
            return 0
        functions = [convert_to_openai_tool(tool) for tool in tools or ()]
        adapter = self._connection.adapter(self._options_with({}))
        return len(self._endpoint.tokenize_chat(to_conversation(messages), functions or None, adapter))

    def _get_ls_params(self, stop: list[str] | None = None, **kwargs: Any) -> LangSmithParams:
        return self._named(super()._get_ls_params(stop=stop, **kwargs))

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        options = self._options_for(stop, kwargs)
        return self._result(self._connection.reply(to_conversation(messages), options), options)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        options = self._options_for(stop, kwargs)
        return self._result(await self._connection.areply(to_conversation(messages), options), options)

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        options = self._options_for(stop, kwargs)
        with closing(self._connection.stream(to_conversation(messages), options)) as deltas:
            for delta in deltas:
                yield self._chunk(delta, options)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        options = self._options_for(stop, kwargs)
        async with aclosing(self._connection.astream(to_conversation(messages), options)) as deltas:
            async for delta in deltas:
                yield self._chunk(delta, options)

    def _result(self, reply: ChatOutput, options: Options) -> ChatResult:
        return ChatResult(generations=[ChatGeneration(message=to_message(reply, self._ending(reply, options)))])

    def _chunk(self, delta: ChatOutput, options: Options) -> ChatGenerationChunk:
        return ChatGenerationChunk(message=to_chunk(delta, self._ending(delta, options)))


def _tool_choice(choice: str | bool | dict[str, Any] | None) -> str | dict[str, Any] | None:
    match choice:
        case True | "any" | "required":
            return "required"
        case None | False:
            return None
        case str() if choice not in ("auto", "none"):
            return {"type": "function", "function": {"name": choice}}
    return choice
