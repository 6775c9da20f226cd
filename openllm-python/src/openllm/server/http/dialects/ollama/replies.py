"""Ollama's replies and errors. They are plain dicts when they run, and schemas in /docs.json."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Generic, Literal, NotRequired, TypeVar

from pydantic_core import to_json
from starlette.responses import Response
from typing_extensions import TypedDict

from openllm.llm.streams import ChatStream, GenerationStream, join_deltas
from openllm.server.errors import ErrorStyle, Failure
from openllm.server.exchange import Exchange
from openllm.server.http import ndjson, sse
from openllm.server.http.body import parse_json
from openllm.server.http.dialects.chat import spell_logprobs
from openllm.server.http.dialects.chat_replies import TokenLogprob
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.ollama.messages import write_context
from openllm.server.http.dialects.ollama.requests import ReplyRequest
from openllm.server.http.encoding import json_response, lazily
from openllm_core.schemas import ChatOutput, TextToken, ToolCall

DoneReason = Literal["stop", "length", "load", "unload"]


class Error(TypedDict):
    error: str


def _error(failure: Failure) -> Error:
    return {"error": failure.message}


OLLAMA_ERRORS = ErrorStyle(Error, _error, stream_format=ndjson.FORMAT)


class Progress(TypedDict, total=False):
    """The last of these has the reason, the counts, and the durations in nanoseconds."""

    model: str
    created_at: str
    done: bool
    done_reason: DoneReason
    logprobs: list[TokenLogprob]
    total_duration: int
    load_duration: int
    prompt_eval_count: int
    prompt_eval_duration: int
    eval_count: int
    eval_duration: int


class CalledFunction(TypedDict):
    index: int
    name: str
    arguments: JsonObject


class Called(TypedDict):
    id: str
    function: CalledFunction


class Said(TypedDict):
    role: Literal["assistant"]
    content: str
    thinking: NotRequired[str]
    tool_calls: NotRequired[list[Called]]


class ChatReply(Progress, total=False):
    message: Said


class GenerateReply(Progress, total=False):
    response: str
    thinking: str
    context: list[int]


R = TypeVar("R", ChatReply, GenerateReply)


def nanoseconds(seconds: float) -> int:
    """Never 0, since clients divide by it."""
    return max(1, round(seconds * 1e9))


class Writer(ABC, Generic[R]):
    """Writes one reply, whole or line by line. Calls are held back until they are complete."""

    def __init__(self, exchange: Exchange, request: ReplyRequest) -> None:
        """The durations count from here."""
        self._exchange = exchange
        self._request = request
        self._start = time.monotonic()

    def nothing(self, reason: DoneReason) -> R:
        """The reply to a request that only loads or unloads its model."""
        reply = self._part(ChatOutput())
        reply["done"], reply["done_reason"] = True, reason
        return reply

    async def answer(self, stream: ChatStream | GenerationStream) -> Response | sse.Events:
        if self._request.stream:
            self._exchange.idle_events = lambda: ndjson.line(self._part(ChatOutput()))
            return self._lines(stream)
        whole = join_deltas([delta async for delta in self._deltas(stream)])
        return await json_response(self._last(whole, whole, stream))

    async def _lines(self, stream: ChatStream | GenerationStream) -> sse.Events:
        deltas = []
        async for delta in self._deltas(stream):
            deltas.append(delta)
            if delta.text or delta.reasoning or delta.text_logprobs:
                yield await self._line(ChatOutput(delta.text, delta.reasoning, text_logprobs=delta.text_logprobs))
        whole = join_deltas(deltas)
        if whole.tool_calls:
            yield await self._line(ChatOutput(tool_calls=whole.tool_calls))
        yield await ndjson.large_line(self._last(ChatOutput(), whole, stream))

    async def _line(self, output: ChatOutput) -> bytes:
        reply = self._part(output)
        return await ndjson.large_line(reply) if output.text_logprobs else ndjson.line(reply)

    async def _deltas(self, stream: ChatStream | GenerationStream) -> AsyncIterator[ChatOutput]:
        async for delta in stream:
            if isinstance(delta, ChatOutput):
                yield delta
                continue
            [chunk], spell = delta.outputs, self._exchange.llm.token_bytes
            rows = zip(chunk.token_ids, chunk.logprobs or (), strict=False)
            tokens = [TextToken(token_id=id_, utf8=list(spell(id_)), logprobs=row) for id_, row in rows]
            yield ChatOutput(chunk.text, finish_reason=chunk.finish_reason, text_logprobs=tokens)

    def _part(self, output: ChatOutput) -> R:
        reply = self._body(output)
        reply["model"] = self._request.model or self._exchange.model_name
        reply["created_at"], reply["done"] = timestamp(time.time()), False
        if output.text_logprobs:
            rows = spell_logprobs(self._exchange.llm, self._request.top_logprobs, output.text_logprobs)
            reply["logprobs"] = lazily(rows)
        return reply

    def _last(self, new: ChatOutput, whole: ChatOutput, stream: ChatStream | GenerationStream) -> R:
        reply, now = self._part(new), time.monotonic()
        first_token = stream.first_token_time or now
        reply["done"], reply["done_reason"] = True, "length" if whole.finish_reason == "length" else "stop"
        reply["load_duration"] = nanoseconds(self._exchange.load_seconds)
        reply["prompt_eval_count"] = stream.usage.prompt_tokens
        reply["prompt_eval_duration"] = nanoseconds(first_token - self._start - self._exchange.load_seconds)
        reply["eval_count"] = stream.usage.completion_tokens
        reply["eval_duration"] = nanoseconds(now - first_token)
        reply["total_duration"] = nanoseconds(now - self._start)
        return reply

    @abstractmethod
    def _body(self, output: ChatOutput) -> R: ...


class ChatWriter(Writer[ChatReply]):
    def _body(self, output: ChatOutput) -> ChatReply:
        message: Said = {"role": "assistant", "content": output.text}
        if output.reasoning:
            message["thinking"] = output.reasoning
        for call in output.tool_calls:
            if (arguments := _arguments(call)) is None:  # A client would run it. As text, it is at least seen.
                message["content"] += f'{{"name": {to_json(call.name).decode()}, "arguments": {call.arguments}'
            else:
                calls = message.setdefault("tool_calls", [])
                calls.append(
                    {"id": call.id, "function": {"index": len(calls), "name": call.name, "arguments": arguments}}
                )
        return {"message": message}


class GenerateWriter(Writer[GenerateReply]):
    history: Sequence[Mapping[str, Any]] = ()
    """The messages that the reply follows, if it is a turn of a conversation."""

    def _body(self, output: ChatOutput) -> GenerateReply:
        return (
            {"response": output.text, "thinking": output.reasoning} if output.reasoning else {"response": output.text}
        )

    def _last(self, new: ChatOutput, whole: ChatOutput, stream: ChatStream | GenerationStream) -> GenerateReply:
        reply = super()._last(new, whole, stream)
        if self.history:
            reply["context"] = write_context([*self.history, {"role": "assistant", "content": whole.text}])
        return reply


def _arguments(call: ToolCall) -> JsonObject | None:
    """None if they were cut short, or are no object."""
    try:
        arguments = parse_json(call.arguments.encode())
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
