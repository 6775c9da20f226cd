"""OpenAI's /v1/responses, without state."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from starlette.responses import Response

from openllm.server.errors import Failure, openai_body
from openllm.server.exchange import Exchange
from openllm.server.http import sse
from openllm.server.http.dialects import responses_replies as replies
from openllm.server.http.dialects.blocks import BlockReader, Change, ContentBlock, ScoredToken
from openllm.server.http.dialects.chat import spell_logprobs
from openllm.server.http.dialects.chat_replies import TokenLogprob
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.responses_request import ResponseRequest
from openllm.server.http.dialects.translation import renaming
from openllm.server.http.encoding import has_many_rows, json_response, lazily
from openllm.server.http.route import Route

_FIELD_NAMES = {"messages": "input", "response_format": "text.format"}
_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_EVENT_NAMES = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}

_Event = dict[str, Any]


async def respond(exchange: Exchange, body: ResponseRequest) -> replies.Response | Response | sse.Events:
    """Answer a text or a conversation. Nothing is stored."""
    adapter = exchange.served.find_adapter(body.model)
    with renaming(_FIELD_NAMES):
        conversation = await exchange.read_conversation(body.messages(), body.conversation_options())
        stream = await exchange.chat(conversation, adapter, body.options())
    reader = BlockReader(stream)
    writer = _ResponseWriter(exchange, body, reader)
    if body.stream:
        events = _EventWriter(writer)
        exchange.failure_events = events.failed
        return events.tell(reader)
    await reader.read_all()
    return await json_response(writer.finished()) if writer.has_logprobs else writer.finished()


class _ResponseWriter:
    """Writes the response and its parts, as far as the reader has got."""

    def __init__(self, exchange: Exchange, body: ResponseRequest, reader: BlockReader) -> None:
        self._exchange = exchange
        self._reader = reader
        self._num_top = body.top_logprobs
        self.begun = _empty_response(exchange, body)

    @property
    def has_logprobs(self) -> bool:
        return any(block.logprobs for block in self._reader.blocks)

    def forget_logprobs(self) -> None:
        for block in self._reader.blocks:
            block.logprobs.clear()

    def spell(self, tokens: Sequence[ScoredToken]) -> list[TokenLogprob]:
        return lazily(spell_logprobs(self._exchange.llm, self._num_top, tokens)) if tokens else []

    def text(self, block: ContentBlock) -> replies.OutputText:
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self.spell(block.logprobs)}

    def so_far(self) -> replies.Response:
        usage = self._reader.usage
        return {
            **self.begun,
            "output": [self.item(block) for block in self._reader.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reader.num_reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def finished(self) -> replies.Response:
        if self._reader.last.finish_reason == "length":
            return {**self.so_far(), "status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {**self.so_far(), "status": "completed", "completed_at": int(time.time())}

    def item_id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._exchange.id}{block.index}"

    def item(self, block: ContentBlock) -> replies.OutputItem:
        head: replies.ItemHead = {"id": self.item_id(block), "status": block.status}
        if block.kind == "call":
            return {
                **head,
                "type": "function_call",
                "call_id": block.call_id,
                "name": block.name,
                "arguments": block.text,
            }
        # An item opens with no part: an event of its own adds that.
        is_new = block.status == "in_progress" and not block.pieces
        if block.kind == "reasoning":
            return {**head, "type": "reasoning", "summary": [], "content": [] if is_new else [_thought(block)]}
        return {**head, "type": "message", "role": "assistant", "content": [] if is_new else [self.text(block)]}


class _EventWriter:
    def __init__(self, writer: _ResponseWriter) -> None:
        self._writer = writer
        self._numbers = itertools.count()

    async def tell(self, reader: BlockReader) -> sse.Events:
        for name in ("response.created", "response.in_progress"):
            yield _encode([self._event(name, {"response": self._writer.begun})])
        steps = {"open": self._opened, "grow": self._grown, "close": self._closed}
        async for change in reader.changes():
            events = steps[change.step](change)
            logprobs = change.block.logprobs if change.step == "close" else change.logprobs
            yield await _encode_large(events) if has_many_rows(logprobs) else _encode(events)
        response = self._writer.finished()
        events = [self._event(f"response.{response['status']}", {"response": response})]
        yield await _encode_large(events) if self._writer.has_logprobs else _encode(events)

    def failed(self, failure: Failure) -> bytes:
        # The schema has the error's fields in the event itself, but the openai package raises only for `error`.
        fields: replies.EventFields = {"code": failure.code, "message": failure.message, "param": failure.param}
        error = self._event("error", {**fields, "error": openai_body(failure)["error"]})
        cause: replies.ResponseError = {"code": "server_error", "message": failure.message}
        self._writer.forget_logprobs()  # The deltas have told them, and there is no time to spell them again.
        response: replies.Response = {**self._writer.so_far(), "status": "failed", "error": cause}
        return _encode([error, self._event("response.failed", {"response": response})])

    def _opened(self, change: Change) -> list[_Event]:
        block = change.block
        events = [self._item_event("added", block)]
        return events if block.kind == "call" else [*events, self._part_event("added", block)]

    def _grown(self, change: Change) -> list[_Event]:
        fields: replies.EventFields = {"delta": change.text}
        if change.block.kind == "text":
            fields["logprobs"] = self._writer.spell(change.logprobs)
        return [self._content_event("delta", change.block, fields)]

    def _closed(self, change: Change) -> list[_Event]:
        block = change.block
        if block.kind == "call":
            events = [self._content_event("done", block, {"name": block.name, "arguments": block.text})]
        else:
            fields: replies.EventFields = {"text": block.text}
            if block.kind == "text":
                fields["logprobs"] = self._writer.spell(block.logprobs)
            events = [self._content_event("done", block, fields), self._part_event("done", block)]
        return [*events, self._item_event("done", block)]

    def _item_event(self, step: str, block: ContentBlock) -> _Event:
        item = self._writer.item(block)
        return self._event(f"response.output_item.{step}", {"output_index": block.index, "item": item})

    def _part_event(self, step: str, block: ContentBlock) -> _Event:
        part = self._writer.text(block) if block.kind == "text" else _thought(block)
        return self._event(f"response.content_part.{step}", {**self._place(block), "part": part})

    def _content_event(self, step: str, block: ContentBlock, fields: replies.EventFields) -> _Event:
        return self._event(f"response.{_EVENT_NAMES[block.kind]}.{step}", {**self._place(block), **fields})

    def _place(self, block: ContentBlock) -> replies.EventFields:
        place: replies.EventFields = {"item_id": self._writer.item_id(block), "output_index": block.index}
        return place if block.kind == "call" else {**place, "content_index": 0}

    def _event(self, name: str, fields: replies.EventFields) -> _Event:
        return {"type": name, "sequence_number": next(self._numbers), **fields}


def _encode(events: Sequence[_Event]) -> bytes:
    return b"".join([sse.event(event, event["type"]) for event in events])


async def _encode_large(events: Sequence[_Event]) -> bytes:
    return b"".join([await sse.large_event(event, event["type"]) for event in events])


def _thought(block: ContentBlock) -> replies.ReasoningText:
    return {"type": "reasoning_text", "text": block.text}


def _empty_response(exchange: Exchange, body: ResponseRequest) -> replies.Response:
    defaults = exchange.llm.config.generation_config
    asked: JsonObject = body.model_dump(include={"tools", "tool_choice", "text"}, by_alias=True, exclude_none=True)
    return {
        "id": f"resp_{exchange.id}",
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "model": body.model or exchange.served.names[0],
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens or defaults.max_new_tokens,
        "temperature": defaults.temperature if body.temperature is None else body.temperature,
        "top_p": defaults.top_p if body.top_p is None else body.top_p,
        "top_logprobs": body.top_logprobs,
        "tools": [{"parameters": None, "strict": None, **tool} for tool in asked["tools"]],
        "tool_choice": asked["tool_choice"],
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": {"type": "text"}, **asked["text"]},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "metadata": body.metadata,
        "truncation": "disabled",
        "store": False,
    }


ROUTES = (Route("/v1/responses", respond, body=ResponseRequest, reply=replies.Response, event=replies.ResponseEvent),)
