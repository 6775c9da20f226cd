"""What the chat dialects share on their way to OpenAI's chat shape, which the library takes."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any, Literal

import attrs
from pydantic import BeforeValidator

from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.sampling import SamplingRequest
from openllm_core.exceptions import UnsupportedError, ValidationError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

UNREADABLE = "[The tool gave an image or a file here. It is left out, since you can read only text.]"
"""A refusal would end an agent's session for good: the result stays in its history, and its user never chose it."""


class OneReplyRequest(SamplingRequest):
    refused = (*SamplingRequest.refused, ("n", (1,)), ("num_return_sequences", (1,)))

    def one_reply_options(self, response_format: JsonObject | None) -> dict[str, Any]:
        """`response_format` is what the dialect's own field asks for."""
        options = self.sampling_options() | {"n": 1, "logprobs": None}
        if response_format is not None and "response_format" in options:
            message = "response_format and another field both shape the reply: give one."
            raise ValidationError(message, param="response_format")
        return options if response_format is None else options | {"response_format": response_format}


def only_types(param: str, *known: str, left_out: Collection[str] = ()) -> BeforeValidator:
    """Refuse an object of any other `type` as unsupported. Both APIs have dozens, and gain more."""

    def check(data: object) -> object:
        match data:
            case {"type": str(kind)} if kind not in known and kind not in left_out:
                message = f"The type {kind[:100]!r} is not supported in {param}: use {' or '.join(known)}."
                raise UnsupportedError(message, param=param)
        return data

    return BeforeValidator(check)


@contextlib.contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Make the library's refusals name a field as the client did."""
    try:
        yield
    except ValidationError as error:
        if error.param is None or error.param not in names:
            raise
        name = names[error.param]
        raise type(error)(str(error).replace(error.param, name, 1), param=name) from error


def template_variables(effort: Effort | None, verbosity: Verbosity | None) -> JsonObject:
    thinking = {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return thinking if verbosity is None else thinking | {"verbosity": verbosity}


def function_tool(
    name: str, description: str | None = None, parameters: JsonObject | None = None, strict: bool | None = None
) -> JsonObject:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@attrs.define
class Turn:
    role: str
    tool_call_id: str | None = None
    texts: list[str] = attrs.Factory(list)
    thoughts: list[str] = attrs.Factory(list)
    calls: list[JsonObject] = attrs.Factory(list)

    def message(self) -> JsonObject:
        optional = {
            "reasoning_content": _paragraphs(self.thoughts),
            "tool_calls": self.calls,
            "tool_call_id": self.tool_call_id,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": self.role, "content": _paragraphs(self.texts), **given}


class Transcript:
    """Gathers a conversation. The assistant's thoughts, texts and calls in a row make one turn."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []

    def add_text(self, role: str, text: str) -> None:
        self._turn(role).texts.append(text)

    def add_thought(self, text: str) -> None:
        self._turn("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | JsonObject) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").calls.append(call)

    def add_result(self, call_id: str | None, text: str) -> None:
        self.turns.append(Turn("tool", call_id, [text]))

    def messages(self) -> list[JsonObject]:
        return [turn.message() for turn in self.turns]

    def _turn(self, role: str) -> Turn:
        if role != "assistant" or not self.turns or self.turns[-1].role != role:
            self.turns.append(Turn(role))
        return self.turns[-1]


def _paragraphs(texts: list[str]) -> str:
    return "\n\n".join(filter(None, texts))
