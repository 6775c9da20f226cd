"""LangChain's messages, to and from ours."""

import json
from collections.abc import Sequence
from typing import Any

from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, convert_to_openai_messages
from langchain_core.messages.ai import UsageMetadata
from langchain_core.messages.tool import invalid_tool_call, tool_call, tool_call_chunk

from openllm_core.exceptions import UnsupportedError
from openllm_core.schemas import ChatOutput

_NOT_CONTENT = ("reasoning", "thinking", "tool_call", "tool_call_chunk", "invalid_tool_call")
"""Blocks that OpenAI's shape holds in other fields of a message."""


def to_conversation(messages: Sequence[BaseMessage]) -> list[dict[str, Any]]:
    conversation = []
    for message in messages:
        # Anthropic's results are blocks of one message, and each becomes a message.
        converted = convert_to_openai_messages([_with_plain_images(message)])
        if isinstance(message, AIMessage):
            _complete_assistant(converted[0], message)
        conversation += converted
    return conversation


def _with_plain_images(message: BaseMessage) -> BaseMessage:
    if isinstance(message.content, str):
        return message
    return message.model_copy(update={"content": [*map(_plain_image, message.content)]})


def _plain_image(block: Any) -> Any:
    """Those that LangChain would fail on, or pass on as no image. It converts the other providers' forms itself."""
    match block:
        case {"type": "image", "base64": str(data)} | {"type": "image", "source_type": "base64", "data": str(data)}:
            image = f"data:;base64,{data}"  # The data tells its format.
        case {"type": "media", "data": str(data), "mime_type": str(kind)} if kind.startswith("image/"):
            image = f"data:{kind};base64,{data}"
        case {"type": "image", "source": {"url": image}} | {"type": "input_image", "image_url": str(image)}:
            pass
        case {"type": "image", "image": image} if not isinstance(image, dict):  # As `LLM.chat` takes it.
            pass
        case (
            {"type": "image" | "input_image", "file_id": str()}
            | {"type": "image", "source_type": "id"}
            | {"type": "image", "source": {"type": "file"}}
        ):
            raise UnsupportedError("An image is given by a file's id: give its data.", param="messages")
        case _:
            return block
    return {"type": "image_url", "image_url": {"url": image}}


def _complete_assistant(converted: dict[str, Any], message: AIMessage) -> None:
    if isinstance(parts := converted["content"], list):
        converted["content"] = [part for part in parts if part.get("type") not in _NOT_CONTENT] or ""
    thoughts = [block.get("reasoning", "") for block in message.content_blocks if block["type"] == "reasoning"]
    if reasoning := "".join(thoughts):
        converted["reasoning_content"] = reasoning
    for call in message.invalid_tool_calls:  # An agent answers these too, and each answer needs its call.
        function = {"name": call["name"] or "", "arguments": call["args"]}
        converted.setdefault("tool_calls", []).append({"type": "function", "id": call["id"], "function": function})


def to_message(reply: ChatOutput, metadata: dict[str, Any]) -> AIMessage:
    message = AIMessage(**_shared_fields(reply, metadata))
    for call in reply.tool_calls:
        try:
            arguments = json.loads(call.arguments)
        except ValueError:
            arguments = None
        if isinstance(arguments, dict):
            message.tool_calls.append(tool_call(name=call.name, args=arguments, id=call.id))
        else:
            error = "The arguments are not a whole JSON object."
            message.invalid_tool_calls.append(
                invalid_tool_call(name=call.name, args=call.arguments, id=call.id, error=error)
            )
    return message


def to_chunk(delta: ChatOutput, metadata: dict[str, Any]) -> AIMessageChunk:
    pieces = [
        tool_call_chunk(name=piece.name or None, args=piece.arguments, id=piece.id or None, index=piece.index)
        for piece in delta.tool_calls
    ]
    return AIMessageChunk(
        **_shared_fields(delta, metadata),
        tool_call_chunks=pieces,
        chunk_position="last" if delta.finish_reason else None,
    )


def _shared_fields(output: ChatOutput, metadata: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {"content": output.text, "response_metadata": metadata}
    if output.reasoning:
        fields["additional_kwargs"] = {"reasoning_content": output.reasoning}
    if usage := output.usage:
        fields["usage_metadata"] = UsageMetadata(
            input_tokens=usage.prompt_tokens,
            output_tokens=usage.completion_tokens,
            total_tokens=usage.total_tokens,
            input_token_details={"cache_read": usage.cached_tokens},
        )
    return fields
