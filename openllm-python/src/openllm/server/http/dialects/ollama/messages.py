"""Ollama's messages and tools, on their way to OpenAI's shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, Field, TypeAdapter
from pydantic_core import to_json

from openllm.server.http.body import Body, ImageData, Items
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.images import Piece, SentImage
from openllm.server.limits import MAX_TOOLS
from openllm.text.templates.content import Content, content_of, pieces_in
from openllm_core.exceptions import ValidationError

_IMAGE_MARK = re.compile(r"(\[img(?:-[0-9]{1,9})?\])")
_IMAGE_GONE = "[An image was here, which you can no longer see.]"
_CONTEXT_VERSION = 2_000_000_001
"""No token has such an id, and it fits the 32 bits that some clients allow."""
_TURNS = TypeAdapter(Items[tuple[str, str]])


class Function(Body):
    name: str
    arguments: JsonObject | str = Field(default_factory=dict)


class Call(Body):
    id: str = ""
    function: Function


class Message(Body):
    role: Annotated[str, AfterValidator(str.lower)]
    content: str = ""
    images: Items[ImageData] = Field(default_factory=list)
    """They come before the content, but for those that `[img]` or `[img-N]` places within it."""
    thinking: str = ""
    tool_calls: Annotated[Items[Call], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


def translate_messages(messages: Sequence[Message]) -> list[JsonObject]:
    """Many clients send no ids. A result then answers the first open call of its tool, or else the first of all."""
    translated: list[JsonObject] = []
    open_calls: list[JsonObject] = []
    num_images = 0
    for place, message in enumerate(messages):
        turn: JsonObject = {"role": message.role, "content": place_images(message.content, message.images, num_images)}
        num_images += len(message.images)
        if message.thinking:
            turn["reasoning_content"] = message.thinking
        if message.tool_calls:
            # The same in every request, so that the conversation's prefix stays cached.
            turn["tool_calls"] = [_call(call, f"call_{place}_{n}") for n, call in enumerate(message.tool_calls)]
            open_calls = list(turn["tool_calls"])
        if message.role == "tool":
            turn |= _answered(message, open_calls)
        translated.append(turn)
    return translated


def place_images(text: str, images: Sequence[str], first_number: int = 0) -> Content:
    """`[img-N]` counts through the whole request, and `[img]` is the next one. A mark that means none stays text."""
    if not images:
        return text
    unplaced = {f"[img-{number}]": SentImage(data) for number, data in enumerate(images, first_number)}
    numbered: list[Piece] = [unplaced.pop(each, each) for each in _IMAGE_MARK.split(text)]
    others = iter(unplaced.values())
    pieces = [next(others, each) if each == "[img]" else each for each in numbered]
    return content_of([*others, *pieces])


def _call(call: Call, own_id: str) -> JsonObject:
    function = {"name": call.function.name, "arguments": call.function.arguments}
    return {"id": call.id or own_id, "type": "function", "function": function}


def _answered(result: Message, open_calls: list[JsonObject]) -> JsonObject:
    """The id and the name of its call, which is taken out of the `open_calls`."""
    if not open_calls:
        return {"tool_call_id": result.tool_call_id or None, "name": result.tool_name or None}
    call = min(open_calls, key=lambda c: (c["id"] != result.tool_call_id, c["function"]["name"] != result.tool_name))
    open_calls.remove(call)
    return {"tool_call_id": call["id"], "name": result.tool_name or call["function"]["name"]}


def translate_tools(tools: Sequence[JsonObject]) -> list[JsonObject]:
    """Ollama asks for no `type`."""
    return [{**tool, "type": tool.get("type") or "function"} for tool in tools]


def write_context(messages: Sequence[Mapping[str, Any]]) -> list[int]:
    """The `context` of /api/generate. It holds the messages and not their tokens, so that they meet the template."""
    return [_CONTEXT_VERSION, *to_json([(message["role"], _as_text(message["content"])) for message in messages])]


def _as_text(content: Content) -> str:
    """A photo would take tens of millions of numbers."""
    return "".join(piece if isinstance(piece, str) else _IMAGE_GONE for piece in pieces_in(content))


def read_context(context: Sequence[int]) -> list[JsonObject]:
    if not context:
        return []
    try:
        turns = _TURNS.validate_json(bytes(context[1:])) if context[0] == _CONTEXT_VERSION else None
    except ValueError:
        turns = None
    if turns is None:
        message = "context is not one that this server gave out: send it back unchanged, or use /api/chat."
        raise ValidationError(message, param="context")
    return [{"role": role, "content": content} for role, content in turns]
