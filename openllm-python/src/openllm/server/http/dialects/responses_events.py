"""A reply as the stream of /v1/responses."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from openllm.server.errors import Failure, openai_body
from openllm.server.http import sse
from openllm.server.http.dialects import responses_replies as replies
from openllm.server.http.dialects.blocks import BlockReader, Change, ContentBlock
from openllm.server.http.dialects.responses_output import ResponseWriter, thought_part
from openllm.server.http.dialects.responses_tools import custom_input
from openllm.server.http.encoding import has_many_rows

_EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "function": "function_call_arguments",
    "custom": "custom_tool_call_input",
}

_Event = dict[str, Any]


class ResponseEvents:
    def __init__(self, writer: ResponseWriter, reader: BlockReader) -> None:
        self._writer = writer
        self._reader = reader
        self._numbers = itertools.count()
        self._is_waiting = False

    async def tell(self, finish: Callable[[], replies.Response]) -> sse.Events:
        for name in ("response.created", "response.in_progress"):
            yield _encode([self._event(name, {"response": self._writer.begun})])
        steps = {"open": self._opened, "grow": self._grown, "close": self._closed}
        self._is_waiting = True
        async for change in self._reader.changes():
            self._is_waiting = False
            logprobs = change.block.logprobs if change.step == "close" else change.logprobs
            if events := steps[change.step](change):
                yield await _encode_large(events) if has_many_rows(logprobs) else _encode(events)
            self._is_waiting = True
        self._is_waiting = False
        response = finish()
        events = [self._event(f"response.{response['status']}", {"response": response})]
        yield await _encode_large(events) if self._writer.has_logprobs else _encode(events)

    def idle(self) -> bytes:
        """An event that adds nothing. It may not overtake those that are numbered and still being encoded."""
        if not self._is_waiting:
            return b""
        if not self._reader.blocks:
            return _encode([self._event("response.in_progress", {"response": self._writer.begun})])
        block = self._reader.blocks[-1]
        return _encode([self._delta(Change("grow", block))]) if self._writer.kind(block) in _EVENT_NAMES else b""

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
        # What other calls send is made from their whole arguments.
        return [self._delta(change)] if self._writer.kind(change.block) in ("reasoning", "text", "function") else []

    def _closed(self, change: Change) -> list[_Event]:
        block, events = change.block, []
        match self._writer.kind(block):
            case "function":
                name = self._writer.offer(block).name
                events = [self._content_event("done", block, {"name": name, "arguments": block.text})]
            case "custom":
                text = custom_input(block.text)
                events = [self._delta(Change("grow", block, text)), self._content_event("done", block, {"input": text})]
            case "reasoning" | "text":
                fields: replies.EventFields = {"text": block.text}
                if block.kind == "text":
                    fields["logprobs"] = self._writer.spell(block.logprobs)
                events = [self._content_event("done", block, fields), self._part_event("done", block)]
        return [*events, self._item_event("done", block)]

    def _delta(self, change: Change) -> _Event:
        fields: replies.EventFields = {"delta": change.text}
        if change.block.kind == "text":
            fields["logprobs"] = self._writer.spell(change.logprobs)
        return self._content_event("delta", change.block, fields)

    def _item_event(self, step: str, block: ContentBlock) -> _Event:
        item = self._writer.item(block)
        return self._event(f"response.output_item.{step}", {"output_index": block.index, "item": item})

    def _part_event(self, step: str, block: ContentBlock) -> _Event:
        part = self._writer.text(block) if block.kind == "text" else thought_part(block)
        return self._event(f"response.content_part.{step}", {**self._place(block), "part": part})

    def _content_event(self, step: str, block: ContentBlock, fields: replies.EventFields) -> _Event:
        name = _EVENT_NAMES[self._writer.kind(block)]
        return self._event(f"response.{name}.{step}", {**self._place(block), **fields})

    def _place(self, block: ContentBlock) -> replies.EventFields:
        place: replies.EventFields = {"item_id": self._writer.item_id(block), "output_index": block.index}
        return place if block.kind == "call" else {**place, "content_index": 0}

    def _event(self, name: str, fields: replies.EventFields) -> _Event:
        return {"type": name, "sequence_number": next(self._numbers), **fields}


def _encode(events: Sequence[_Event]) -> bytes:
    return b"".join([sse.event(event, event["type"]) for event in events])


async def _encode_large(events: Sequence[_Event]) -> bytes:
    return b"".join([await sse.large_event(event, event["type"]) for event in events])
