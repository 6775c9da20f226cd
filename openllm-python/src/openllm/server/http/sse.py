"""Server-sent events, and the writer of any stream.

An event costs one encoding and one write; `Watch` does all the timing.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from starlette.types import Send

from openllm.server.http.encoding import PIECE_BYTES, json_pieces, to_ascii_json

Events = AsyncGenerator[bytes, None]
"""What a handler returns in order to stream."""

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"

_HEADERS = (
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds events back.
)


def event(data: object, name: str | None = None) -> bytes:
    return _frame(to_ascii_json(data), name)


async def large_event(data: object, name: str | None = None) -> bytes:
    """The same bytes, for data that may take long to encode."""
    return _frame(b"".join([piece async for piece in json_pieces(data)]), name)


def _frame(json: bytes, name: str | None) -> bytes:
    return b"data: %b\n\n" % json if name is None else b"event: %b\ndata: %b\n\n" % (name.encode(), json)


class StreamFormat(NamedTuple):
    content_type: str
    event: Callable[[object, str | None], bytes]
    """Frames data, and perhaps its name."""
    comment: bytes
    """What keeps a quiet connection open, and is not seen by a client's code."""

    @property
    def media_type(self) -> str:
        return self.content_type.partition(";")[0]


FORMAT = StreamFormat("text/event-stream; charset=utf-8", event, KEEP_ALIVE)


class EventWriter:
    """One response's events."""

    def __init__(self, send: Send, stream_format: StreamFormat = FORMAT) -> None:
        self._send = send
        self._format = stream_format
        self._last_write = self._last_event = time.monotonic()
        self.idle_events: Callable[[], bytes] | None = None
        self._writing = False
        self._num_bytes = 0
        self.started = False

    @property
    def quiet_seconds(self) -> float:
        return time.monotonic() - self._last_write

    @property
    def blocked(self) -> bool:
        """Whether a write is waiting for the client to read."""
        return self._writing

    async def start(self) -> None:
        headers = [(b"content-type", self._format.content_type.encode()), *_HEADERS]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self.started = True

    async def keep_alive(self, event_seconds: float) -> None:
        """Send a comment, or the dialect's idle events if there has been no event for that long."""
        is_due = time.monotonic() - self._last_event > event_seconds
        if data := (is_due and self.idle_events and self.idle_events()) or self._format.comment:
            await self.write(data)

    async def write(self, data: bytes, *, last: bool = False) -> None:
        self._last_write = time.monotonic()
        if data is not KEEP_ALIVE:
            self._last_event = self._last_write
        self._writing = True
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self._writing = False
        # Neither a backlog of events nor a quick reader ever makes a stream wait, so it must give way by itself.
        self._num_bytes += len(data)
        if self._num_bytes > PIECE_BYTES:
            self._num_bytes = 0
            await asyncio.sleep(0)
