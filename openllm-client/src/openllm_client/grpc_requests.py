"""Requests, from the plain data of the transport seam to protobuf messages."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from openllm_client import images
from openllm_client.proto import messages as pb
from openllm_core import GenerationConfig

Body = Mapping[str, Any]

_TEXT_KEYS = ("role", "content", "name", "reasoning_content", "tool_call_id")
_CHAT_KEYS = ("messages", "tools", "tool_choice", "chat_template_kwargs", "model", "stream", "stream_options")
"""What a chat's body holds beside its generation settings."""


def generate(body: Body) -> pb.GenerateRequest:
    settings = {**body.get("llm_config", {}), **({"stop": body["stop"]} if "stop" in body else {})}
    return pb.GenerateRequest(prompt=body["prompt"], config=_config(settings), adapter_name=body.get("adapter_name"))


def chat(body: Body) -> pb.ChatRequest:
    choice = body.get("tool_choice")
    return pb.ChatRequest(
        conversation=conversation(body),
        config=_config({name: value for name, value in body.items() if name not in _CHAT_KEYS}),
        adapter_name=body.get("model"),
        tool_choice=choice if isinstance(choice, str) else None,
        tool_choice_json=None if isinstance(choice, str) else _json(choice),
    )


def conversation(body: Body) -> pb.Conversation:
    return pb.Conversation(
        messages=map(_message, body["messages"]),
        tools_json=_json(body.get("tools")),
        add_generation_prompt=body.get("add_generation_prompt"),
        chat_template_kwargs_json=_json(body.get("chat_template_kwargs")),
        adapter_name=body.get("adapter_name"),
    )


def embed(texts: Sequence[str]) -> pb.EmbedRequest:
    return pb.EmbedRequest(texts=texts)


def _message(message: object) -> pb.Message:
    if not isinstance(message, Mapping):
        raise TypeError("each message must be a dict with a role and content")
    if parts := images.parts_of(message):
        message = {key: value for key, value in images.without_images(message).items() if key != "content"}
    texts: Body = {key: value for key, value in message.items() if key in _TEXT_KEYS and isinstance(value, str)}
    others = {key: value for key, value in message.items() if key not in texts}
    return pb.Message(**texts, parts=map(_part, parts or ()), extra_json=_json(others or None))


def _part(part: object) -> pb.Part:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return pb.Part(text=text)
        case {"type": "image", "image": bytes(data)}:
            return pb.Part(image=data)
        case {"type": "image", "image": str(url)}:
            return pb.Part(image_url=url)
    raise TypeError("each part of a message's content must be a text or an image")


def _config(settings: Body) -> pb.GenerationConfig:
    known = GenerationConfig.keywords()
    others = {name: value for name, value in settings.items() if name not in known}
    config = pb.GenerationConfig(response_format_json=_json(others.pop("response_format", None)))
    for name, value in GenerationConfig.checked({name: settings[name] for name in settings if name in known}).items():
        if not _set(config, name, value):
            others[name] = value
    config.extra_json = _json(others or None) or ""
    return config


def _set(config: pb.GenerationConfig, name: str, value: Any) -> bool:
    """Return whether the field can say it: an empty list would look unset, and a number may be too wide."""
    try:
        typed: Body = {name: [pb.TokenIds(ids=ids) for ids in value] if name == "bad_words_ids" else value}
        field = pb.GenerationConfig(**typed)
    except ValueError:
        return False
    config.MergeFrom(field)
    return bool(field.ListFields())


def _json(value: object) -> str | None:
    return None if value is None else json.dumps(value, allow_nan=False, ensure_ascii=False)
