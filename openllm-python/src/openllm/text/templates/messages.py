"""Messages in OpenAI's shape, capped, checked and brought into the shape that chat templates expect."""

import itertools
import json
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from typing import Any, NoReturn

from openllm.text.images.picture import DEFAULT_CAPS, ImageCaps, Picture, read_picture
from openllm.text.templates.content import Content, Piece, content_of
from openllm_core.exceptions import UnsupportedError, ValidationError

Message = Mapping[str, Any]

MAX_DEPTH = 200
MAX_VALUES = 2**20
MAX_CHARACTERS = 2**25

_INDENT = 4
"""Templates print JSON with up to this many spaces for each level, so a small, deep value can be a huge text."""
_MAX_BITS = 14_000
"""Python refuses to print a whole number of more than 4,300 digits."""
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}


def read_messages(messages: str | Sequence[Message], caps: ImageCaps = DEFAULT_CAPS) -> list[Message]:
    """Each has a known role, and a `Content`. A lone string is a user's message."""
    if isinstance(messages, list | tuple):  # First, since an image's bytes are no text of the prompt.
        messages = _with_pictures(messages, caps)
    check_input(messages, "messages")
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise ValidationError("messages must be a list of one message or more.", param="messages")
    read = [_read_message(message, f"messages[{number}]") for number, message in enumerate(messages)]
    check_input([message["tool_calls"] for message in read if "tool_calls" in message], "messages")  # Parsed now.
    return read


def _with_pictures(messages: Sequence[Any], caps: ImageCaps) -> list[Any]:
    """A `Picture` takes the place of each image's part. What is malformed stays, to be refused later."""
    listed = [_listed_parts(message) for message in messages[: MAX_VALUES + 1]]
    if len(messages) + sum(len(parts) for lists in listed for parts in lists) > MAX_VALUES:
        _refuse("messages", f"holds more than {MAX_VALUES} values")
    numbers = itertools.count(1)

    def read(given: object, where: str) -> Picture:
        if next(numbers) > caps.max_count:
            _refuse("messages", f"holds more than the limit of {caps.max_count} images: send fewer")
        return read_picture(given, caps, f"The image at {where}")

    def parts_of(images: Sequence[object], parts: Sequence[object], where: str) -> Iterator[object]:
        for place, image in enumerate(images):
            yield read(image, f"{where}.images[{place}]")
        for place, part in enumerate(parts):
            match part:
                case {"type": "image_url", "image_url": {"url": image} | image}:
                    yield read(image, f"{where}.content[{place}]")
                case {"type": "image", "image": image} | {"type": "image", "url": image}:
                    yield read(image, f"{where}.content[{place}]")
                case _:
                    yield part

    return [
        {**message, "images": None, "content": list(parts_of(*lists, f"messages[{number}]"))} if any(lists) else message
        for number, (message, lists) in enumerate(zip(messages, listed, strict=True))
    ]


def _listed_parts(message: object) -> tuple[Sequence[object], Sequence[object]]:
    """Its `images`, which Ollama's clients put beside the content, and its parts. Both are empty for a plain text."""
    if not isinstance(message, Mapping):
        return (), ()
    images, content = message.get("images") or (), message.get("content")
    images = images if isinstance(images, list | tuple) else [images]
    if isinstance(content, list | tuple):
        return images, content
    return images, [{"type": "text", "text": content}] if images and content is not None else ()


def _read_message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise ValidationError(f"{where} must be a dict with a role and content.", param="messages")
    message = {key: value for key, value in given.items() if value is not None}
    role = message.get("role")
    if not isinstance(role, str) or role not in _ROLES:
        raise ValidationError(f"{where}.role must be one of {', '.join(_ROLES)}, not {role!r}.", param="messages")
    message["role"] = _ROLES[role]
    without_content = message.get("refusal", "") if role == "assistant" else None
    message["content"] = _read_content(message.get("content", without_content), where)
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = [_read_call(call, where) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := message.get("reasoning_content") or message.get("thinking") or message.get("reasoning"):
        message = {"thinking": reasoning, **message, "reasoning_content": reasoning}
    return message


def _read_content(content: object, where: str) -> Content:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise ValidationError(f"{where}.content must be a string or a list of parts.", param="messages")
    return content_of(_read_part(part, where) for part in content)


def _read_part(part: object, where: str) -> Piece:
    match part:
        case Picture():
            return part
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image" | "image_url"}:
            shapes = '{"type": "image_url", "image_url": {"url": "data:..."}} or {"type": "image", "image": ...}'
            raise ValidationError(f"An image of {where}.content is not {shapes}.", param="messages")
        case {"type": kind} if kind != "text":
            raise UnsupportedError(
                f"{where} has a part of type {kind!r}, but only text and images are supported.", param="messages"
            )
    raise ValidationError(f'A part of {where}.content is not {{"type": "text", "text": ...}}.', param="messages")


def _read_call(call: Any, where: str) -> Mapping[str, Any]:
    match call:
        case {"function": {"name": str(name), **function}}:
            arguments = _as_object(function.get("arguments") or {})
            return {**call, "type": "function", "function": {"name": name, "arguments": arguments}}
    raise ValidationError(f'A tool call of {where} is not {{"function": {{"name": ...}}}}.', param="messages")


def _as_object(arguments: Any) -> Any:
    """Templates want an object. A model's malformed JSON stays text, so that it does not end the conversation."""
    try:
        return json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        return arguments


def check_input(given: object, param: str) -> None:
    """Refuse what is too deep or too large for a template, which may walk and print all of it, or cannot be text.

    A value that holds itself is too deep.
    """
    level, num_values, num_characters = [given], 1, 0
    for depth in range(MAX_DEPTH + 1):
        inner: list[object] = []
        for value in level:
            num_characters += depth * _INDENT
            if isinstance(value, str):
                num_characters += len(value)
                _check_unicode(value, param)
            elif isinstance(value, int) and value.bit_length() > _MAX_BITS:
                _refuse(param, "holds a number with too many digits")
            elif isinstance(value, Mapping | Sequence | Set):
                if (num_values := num_values + len(value)) > MAX_VALUES:
                    _refuse(param, f"holds more than {MAX_VALUES} values")
                inner += _contents(value)
            if num_characters > MAX_CHARACTERS:
                _refuse(param, f"would take more than {MAX_CHARACTERS} characters in the prompt")
        if not (level := inner):
            return
    _refuse(param, f"is nested more than {MAX_DEPTH} levels deep")


def _contents(container: Collection[object]) -> list[object]:
    return [*container, *container.values()] if isinstance(container, Mapping) else [*container]


def _check_unicode(text: str, param: str) -> None:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError as error:
        surrogate = f"the lone surrogate {text[error.start]!a}"
        _refuse(
            param, f"is not valid Unicode: it holds {surrogate}, half of an emoji or such. Cut text between characters"
        )


def _refuse(param: str, reason: str) -> NoReturn:
    raise ValidationError(f"{param} {reason}.", param=param)
