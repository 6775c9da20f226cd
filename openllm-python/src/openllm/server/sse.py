"""Server-sent events. An event costs one encoding and one write; `Watch` does all the timing."""

import time
from collections.abc import AsyncGenerator

from pydantic_core import to_json
from starlette.types import Send

Events = AsyncGenerator[bytes, None]
"""What a handler returns in order to stream."""

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"

_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds events back.
)


def event(data: object, name: str | None = None) -> bytes:
    # ASCII, because some clients split lines at U+2028 and U+0085 too.
    line = b"data: %b\n\n" % to_json(data, ensure_ascii=True, inf_nan_mode="null")
    return line if name is None else b"event: %b\n%b" % (name.encode(), line)


class EventWriter:
    """One response's events."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._last_write = time.monotonic()
        self._writing = False
        self.started = False

    @property
    def quiet_seconds(self) -> float:
        return time.monotonic() - self._last_write

    @property
    def blocked(self) -> bool:
        """Whether a write is waiting for the client to read."""
        return self._writing

    async def start(self) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
        self.started = True

    async def write(self, data: bytes, *, last: bool = False) -> None:
        self._last_write = time.monotonic()
        self._writing = True
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self._writing = False
