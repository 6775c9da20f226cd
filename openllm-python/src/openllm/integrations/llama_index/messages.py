"""LlamaIndex's messages and responses, to and from ours."""

import json
from typing import Any

from llama_index.core.base.llms.types import (
    CachePoint,
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    ContentBlock,
    MessageRole,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)

from openllm.library.chat_stream import join_deltas
from openllm_core.exceptions import UnsupportedError
from openllm_core.schemas import ChatOutput

_ROLES = {MessageRole.CHATBOT: "assistant", MessageRole.MODEL: "assistant", MessageRole.FUNCTION: "tool"}


def to_dict(message: ChatMessage) -> dict[str, Any]:
    thoughts, calls = [], []
    for block in message.blocks:
        match block:
            case ThinkingBlock():
                thoughts.append(block.content or "")
            case ToolCallBlock(tool_kwargs=given):
                function = {
                    "name": block.tool_name,
                    "arguments": given if isinstance(given, str) else json.dumps(given),
                }
                calls.append({"type": "function", "id": block.tool_call_id, "function": function})
            case TextBlock() | CachePoint():  # Every prefix is cached anyway.
                pass
            case _:
                problem = f"A message has a block of type {block.block_type!r}, but only text is supported."
                raise UnsupportedError(problem, param="messages")
    optional = {
        "reasoning_content": "".join(thoughts),
        "tool_calls": calls,
        "tool_call_id": message.additional_kwargs.get("tool_call_id"),
        "name": message.additional_kwargs.get("name"),
    }
    role = _ROLES.get(message.role, message.role.value)
    return {"role": role, "content": message.content or ""} | {key: value for key, value in optional.items() if value}


class Responses:
    """Makes one reply's responses. In LlamaIndex each holds the whole reply so far, and beside it what is new."""

    def __init__(self) -> None:
        self._reply = ChatOutput()

    def completion(self, delta: ChatOutput) -> CompletionResponse:
        self._reply = join_deltas([self._reply, delta])
        return CompletionResponse(text=self._reply.text, delta=delta.text, **_ending(delta))

    def chat(self, delta: ChatOutput) -> ChatResponse:
        reply = self._reply = join_deltas([self._reply, delta])
        blocks: list[ContentBlock] = [ThinkingBlock(content=reply.reasoning)] if reply.reasoning else []
        if reply.text or not reply.tool_calls:
            blocks.append(TextBlock(text=reply.text))
        for call in reply.tool_calls:
            blocks.append(ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments))
        response = ChatResponse(
            message=ChatMessage(role=MessageRole.ASSISTANT, blocks=blocks), delta=delta.text, **_ending(delta)
        )
        if delta.reasoning:
            response.additional_kwargs["thinking_delta"] = delta.reasoning
        return response


def _ending(delta: ChatOutput) -> dict[str, Any]:
    """`raw["usage"]` is where LlamaIndex's token counter looks."""
    return {"raw": {"finish_reason": delta.finish_reason, "usage": delta.usage.model_dump()}} if delta.usage else {}
