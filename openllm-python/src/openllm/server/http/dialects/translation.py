"""What the chat dialects share on their way to OpenAI's chat shape, which the library takes."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import attrs

from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.sampling import SamplingRequest
from openllm.server.images import Piece
from openllm.text.templates.content import content_of
from openllm_core.exceptions import ValidationError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]


class OneReplyRequest(SamplingRequest):
    refused = (*SamplingRequest.refused, ("n", (1,)), ("num_return_sequences", (1,)))

    def one_reply_options(self, response_format: JsonObject | None) -> dict[str, Any]:
        """`response_format` is what the dialect's own field asks for."""
        options = self.sampling_options() | {"n": 1, "logprobs": None}
        if response_format is not None and "response_format" in options:
            message = "response_format and another field both shape the reply: give one."
            raise ValidationError(message, param="response_format")
        return options if response_format is None else options | {"response_format": response_format}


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
    pieces: list[Piece] = attrs.Factory(list)
    thoughts: list[str] = attrs.Factory(list)
    calls: list[JsonObject] = attrs.Factory(list)

    def message(self) -> JsonObject:
        optional = {
            "reasoning_content": "\n\n".join(filter(None, self.thoughts)),
            "tool_calls": self.calls,
            "tool_call_id": self.tool_call_id,
        }
        given = {key: value for key, value in optional.items() if value}
        return {"role": self.role, "content": content_of(self.pieces), **given}


class Transcript:
    """Gathers a conversation. The assistant's thoughts, texts and calls in a row make one turn."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []

    def add_content(self, role: str, *pieces: Piece) -> None:
        turn = self._turn(role)
        if any(pieces):
            turn.pieces += ["\n\n", *pieces] if turn.pieces else pieces

    def add_thought(self, text: str) -> None:
        self._turn("assistant").thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str | JsonObject) -> None:
        call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").calls.append(call)

    def add_result(self, call_id: str | None, *pieces: Piece) -> None:
        self.turns.append(Turn("tool", call_id, list(pieces)))

    def messages(self) -> list[JsonObject]:
        return [turn.message() for turn in self.turns]

    def _turn(self, role: str) -> Turn:
        if role != "assistant" or not self.turns or self.turns[-1].role != role:
            self.turns.append(Turn(role))
        return self.turns[-1]
