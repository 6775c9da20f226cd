"""Replies, from plain data to core's schemas."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

from openllm_client.bodies import ResponseFormat
from openllm_core import ChatOutput, EmbeddingsOutput, ToolCall, Usage
from openllm_core.exceptions import GenerationError, OpenLLMException, ValidationError
from openllm_core.schemas import Schema

SchemaT = TypeVar("SchemaT", bound=Schema)

_JSON_FORMATS = ("json_schema", "json_object")


def read(reply: Any, schema: type[SchemaT]) -> SchemaT:
    with _expecting(schema):
        return schema.model_validate(reply)


def read_embeddings(reply: Any) -> EmbeddingsOutput:
    """From OpenAI's shape."""
    with _expecting(EmbeddingsOutput):
        vectors = [item["embedding"] for item in reply["data"]]
        return EmbeddingsOutput(embeddings=vectors, num_tokens=reply["usage"]["prompt_tokens"])


def read_chat(reply: Any, response_format: ResponseFormat | None) -> ChatOutput:
    with _expecting(ChatOutput):
        choice = reply["choices"][0]
        message = choice["message"]
        is_whole = choice["finish_reason"] == "stop"
        parsed = _parse(message["content"], response_format) if is_whole else None
        return _chat_output(reply, choice, message, parsed)


def read_chat_delta(event: Any) -> ChatOutput:
    with _expecting(ChatOutput):
        # A server that was started with --n sends more choices than the one that a chat returns.
        choice: Any = next((choice for choice in event["choices"] if not choice.get("index")), {})
        return _chat_output(event, choice, choice.get("delta", {}), None)


def _chat_output(reply: Any, choice: Any, message: Any, parsed: Any) -> ChatOutput:
    return ChatOutput(
        text=message.get("content") or "",
        reasoning=message.get("reasoning_content"),
        tool_calls=[_tool_call(position, call) for position, call in enumerate(message.get("tool_calls") or ())],
        parsed=parsed,
        finish_reason=choice.get("finish_reason"),
        usage=_usage(reply["usage"]) if reply.get("usage") else None,
    )


def _tool_call(position: int, call: Mapping[str, Any]) -> ToolCall:
    function = call["function"]
    return ToolCall(
        index=call.get("index", position),
        id=call.get("id") or "",
        name=function.get("name") or "",
        arguments=function.get("arguments") or "",
    )


def _usage(usage: Mapping[str, Any]) -> Usage:
    return Usage(
        prompt_tokens=usage["prompt_tokens"],
        completion_tokens=usage["completion_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0),
    )


def _parse(text: str, response_format: ResponseFormat | None) -> Any:
    if not isinstance(response_format, type) and (response_format or {}).get("type") not in _JSON_FORMATS:
        return None
    try:
        value = json.loads(text)
    except json.JSONDecodeError:  # A stop string has cut it, which OpenAI's reply does not tell.
        return None
    try:
        return response_format.model_validate_json(text) if isinstance(response_format, type) else value
    except ValueError as error:  # A validator can ask for more than the schema says.
        raise GenerationError(f"The reply does not fit response_format: {' '.join(str(error).split())}") from error


@contextmanager
def _expecting(schema: type) -> Iterator[None]:
    try:
        yield
    except (LookupError, TypeError, AttributeError, ValidationError) as error:
        raise OpenLLMException(f"The reply is not a {schema.__name__}. Is this an OpenLLM server?") from error
