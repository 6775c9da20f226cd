"""LlamaIndex's messages and responses, to and from ours."""

import json
from typing import Any

from llama_index.core.base.llms.types import (
    CachePoint,
    ChatMessage,
    ChatResponse,
    CompletionResponse,
    ContentBlock,
    ImageBlock,
    MessageRole,
    TextBlock,
    ThinkingBlock,
    ToolCallBlock,
)

from openllm.llm.streams import join_deltas
from openllm.text.templates.content import content_of
from openllm_core.exceptions import UnsupportedError, ValidationError
from openllm_core.schemas import ChatOutput

_ROLES = {MessageRole.CHATBOT: "assistant", MessageRole.MODEL: "assistant", MessageRole.FUNCTION: "tool"}


def to_dict(message: ChatMessage) -> dict[str, Any]:
    thoughts, calls = [], []
    pieces: list[object] = []
    for block in message.blocks:
        match block:
            case ThinkingBlock():
                thoughts.append(block.content or "")
            case ToolCallBlock():
                calls.append(_call_dict(block))
            case TextBlock():  # Texts that touch get a line break between them, as in `message.content`.
                pieces.append(f"\n{block.text}" if pieces and isinstance(pieces[-1], str) else block.text)
            case ImageBlock():
                pieces.append(_image_of(block))
            case CachePoint():  # Every prefix is cached anyway.
                pass
            case _:
                problem = f"A message has a block of type {block.block_type!r}, but only text and images are supported."
                raise UnsupportedError(problem, param="messages")
    optional = {
        "reasoning_content": "".join(thoughts),
        "tool_calls": calls or message.additional_kwargs.get("tool_calls"),
        "tool_call_id": message.additional_kwargs.get("tool_call_id"),
        "name": message.additional_kwargs.get("name"),
    }
    role = _ROLES.get(message.role, message.role.value)
    return {"role": role, "content": content_of(pieces)} | {key: value for key, value in optional.items() if value}


def _image_of(block: ImageBlock) -> bytes:
    """LlamaIndex would download a URL, which may have come from a document or a user."""
    if not (block.image or block.path or str(block.url).startswith("data:")):
        message = "An ImageBlock needs its image, a path or a data URL. No other URL is fetched: download it first."
        raise UnsupportedError(message, param="messages")
    try:
        data: bytes = block.resolve_image().read()
    except (OSError, ValueError) as error:
        raise ValidationError(f"An ImageBlock cannot be read: {error}.", param="messages") from error
    return data


def _call_dict(block: ToolCallBlock) -> dict[str, Any]:
    arguments = block.tool_kwargs if isinstance(block.tool_kwargs, str) else json.dumps(block.tool_kwargs)
    return {"type": "function", "id": block.tool_call_id, "function": {"name": block.tool_name, "arguments": arguments}}


class Responses:
    """Makes one reply's responses. In LlamaIndex each holds the whole reply so far, and beside it what is new."""

    def __init__(self) -> None:
        self._reply = ChatOutput()

    def completion(self, delta: ChatOutput) -> CompletionResponse:
        self._reply = join_deltas([self._reply, delta])
        return CompletionResponse(text=self._reply.text, delta=delta.text, raw=_ending(delta))

    def chat(self, delta: ChatOutput) -> ChatResponse:
        self._reply = join_deltas([self._reply, delta])
        thinking = {"thinking_delta": delta.reasoning} if delta.reasoning else {}
        message = _to_message(self._reply)
        return ChatResponse(message=message, delta=delta.text, raw=_ending(delta), additional_kwargs=thinking)


def _to_message(reply: ChatOutput) -> ChatMessage:
    calls = [
        ToolCallBlock(tool_call_id=call.id, tool_name=call.name, tool_kwargs=call.arguments)
        for call in reply.tool_calls
    ]
    blocks: list[ContentBlock] = [ThinkingBlock(content=reply.reasoning)] if reply.reasoning else []
    if reply.text or not calls:
        blocks.append(TextBlock(text=reply.text))
    # LlamaIndex's structured streams still look for calls in their older place.
    older = {"tool_calls": [_call_dict(call) for call in calls]} if calls else {}
    return ChatMessage(role=MessageRole.ASSISTANT, blocks=[*blocks, *calls], additional_kwargs=older)


def _ending(delta: ChatOutput) -> dict[str, Any] | None:
    """`raw["usage"]` is where LlamaIndex's token counter looks."""
    return {"finish_reason": delta.finish_reason, "usage": delta.usage.model_dump()} if delta.usage else None
