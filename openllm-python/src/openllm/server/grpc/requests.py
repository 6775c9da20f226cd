"""Requests, from protobuf messages to the plain data that the HTTP routes check."""

from typing import Any

from google.protobuf.message import Message
from pydantic import TypeAdapter

from openllm.server import limits
from openllm.server.http.body import has_too_many_nodes, parse_json, validate
from openllm.server.http.dialects.conversation import ConversationBody
from openllm_client.proto import messages as pb
from openllm_core.exceptions import ValidationError

_CONVERSATION = TypeAdapter(ConversationBody)


def read_fields(message: Message) -> dict[str, Any]:
    """The fields that are set. `x_json` is parsed and becomes `x`, and the keys of `extra_json` join the rest."""
    fields = {field.name.removesuffix("_json"): _read(field.name, value) for field, value in message.ListFields()}
    extra = fields.pop("extra", {})
    if not isinstance(extra, dict):
        raise ValidationError("extra_json must hold a JSON object.", param="extra_json")
    for name in extra.keys() & fields.keys():
        raise ValidationError(f"{name} is set both as a field and in extra_json: give one.", param=name)
    return fields | extra


def read_conversation(conversation: pb.Conversation) -> ConversationBody:
    limits.check_cap("messages", len(conversation.messages), limits.MAX_MESSAGES, " items")
    _check_nodes("messages", "".join(message.extra_json for message in conversation.messages))
    return validate(_CONVERSATION, read_fields(conversation))


def read_json(name: str, text: str) -> Any:
    _check_nodes(name, text)
    try:
        return parse_json(text.encode())
    except ValueError as error:
        raise ValidationError(f"{name} {error}.", param=name) from None


def _check_nodes(name: str, text: str) -> None:
    if has_too_many_nodes(text.encode()):
        message = f"{name} is over this server's limit of {limits.MAX_JSON_NODES} strings, arrays and objects."
        raise ValidationError(message, param=name)


def _read(name: str, value: Any) -> Any:
    match value:
        case str() if name.endswith("_json"):
            return read_json(name, value)
        case str() | int() | float():
            return value
        case pb.TokenIds():
            return list(value.ids)
        case pb.ToolCall():
            return {"id": value.id, "type": "function", "function": {"name": value.name, "arguments": value.arguments}}
        case pb.Part():
            kind = value.WhichOneof("kind") or "text"
            return {"type": kind, kind: getattr(value, kind)}
        case pb.Message() if value.parts:
            fields = read_fields(value)
            if "content" in fields:
                raise ValidationError("A message has both content and parts: give one.", param="messages")
            fields["content"] = fields.pop("parts")
            return fields
        case Message():
            return read_fields(value)
    return dict(value) if hasattr(value, "keys") else [_read(name, item) for item in value]
