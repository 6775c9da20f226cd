"""Tool calls, on which LlamaIndex builds its agents and its structured output."""

import contextlib
from collections.abc import Sequence
from typing import Any

from llama_index.core.base.llms.types import ChatMessage, ChatResponse, ToolCallBlock
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.program import FunctionCallingProgram
from llama_index.core.prompts import PromptTemplate
from llama_index.core.tools import BaseTool
from pydantic import BaseModel
from pydantic_core import from_json

from openllm_core.exceptions import GenerationError


class ToolCalling(FunctionCallingLLM):
    def _prepare_chat_with_tools(
        self,
        tools: Sequence[BaseTool],
        user_msg: str | ChatMessage | None = None,
        chat_history: list[ChatMessage] | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
        tool_required: bool = False,
        tool_choice: str | dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        asked = [ChatMessage(user_msg) if isinstance(user_msg, str) else user_msg] if user_msg else []
        if isinstance(tool_choice, str) and tool_choice not in ("auto", "none", "required"):
            tool_choice = {"type": "function", "function": {"name": tool_choice}}
        request = {"messages": [*(chat_history or ()), *asked], **kwargs}
        if not tools:
            return request
        return request | {
            "tools": [tool.metadata.to_openai_tool(skip_length_check=True) for tool in tools],
            "tool_choice": tool_choice or ("required" if tool_required else None),
            "parallel_tool_calls": allow_parallel_tool_calls,
        }

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True, **kwargs: Any
    ) -> list[ToolSelection]:
        blocks = [block for block in response.message.blocks if isinstance(block, ToolCallBlock)]
        if not blocks and error_on_no_tool_call:
            raise GenerationError("The model called no tool. To make it, pass tool_required=True.")
        return [
            ToolSelection(
                tool_id=block.tool_call_id or "",
                tool_name=block.tool_name,
                tool_kwargs=_arguments(block, is_finished=response.raw is not None),
            )
            for block in blocks
        ]

    # LlamaIndex forces the call for a plain structured reply, but would leave a streamed one to the model.

    def _structured_stream_call(
        self,
        output_cls: type[BaseModel],
        prompt: PromptTemplate,
        llm_kwargs: dict[str, Any] | None = None,
        **prompt_args: Any,
    ) -> Any:
        return self._forcing(output_cls, prompt).stream_call(llm_kwargs=llm_kwargs, **prompt_args)

    async def _structured_astream_call(
        self,
        output_cls: type[BaseModel],
        prompt: PromptTemplate,
        llm_kwargs: dict[str, Any] | None = None,
        **prompt_args: Any,
    ) -> Any:
        return await self._forcing(output_cls, prompt).astream_call(llm_kwargs=llm_kwargs, **prompt_args)

    def _forcing(self, output_cls: type[BaseModel], prompt: PromptTemplate) -> FunctionCallingProgram[Any]:
        return FunctionCallingProgram.from_defaults(output_cls, prompt=prompt, llm=self, tool_choice="required")


def _arguments(block: ToolCallBlock, *, is_finished: bool) -> Any:
    """While a call is streamed, those that have arrived. A tool must never run on half of them."""
    given = block.tool_kwargs
    if not isinstance(given, str):
        return given
    with contextlib.suppress(ValueError):
        # LlamaIndex would take any other value for no arguments, and run the tool.
        if isinstance(value := from_json(given, allow_partial=False if is_finished else "trailing-strings"), dict):
            return value
    if not is_finished:
        return {}
    raise GenerationError(
        f"The arguments of the call of {block.tool_name} are no whole JSON object. If they were cut, raise max_tokens."
    )
