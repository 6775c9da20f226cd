"""A cap on the bodies that a worker holds, over all its connections."""

import asyncio
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from openllm.server.errors import Failure
from openllm.server.limits import MAX_HELD_BYTES, SMALL_BODY_BYTES

_PIECE_BYTES = 2**18


class BodyBudget:
    """ASGI middleware. A request's body counts until it is answered, as what was parsed from it lives that long.

    Unfinished bodies give way, oldest first, so that holding some open keeps nobody out. A small one always passes.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._held: dict[_Body, int] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = _Body(receive)

        async def receive_within_budget() -> Message:
            message = await body.receive()
            if message["type"] == "http.request" and body.size > SMALL_BODY_BYTES:
                self._hold(body)
            return message

        def send_reply(message: Message) -> Awaitable[None]:
            if message.get("more_body") or len(message.get("body", b"")) <= _PIECE_BYTES:
                return send(message)
            return _send_in_pieces(message["body"], send)

        try:
            await self._app(scope, receive_within_budget, send_reply)
        finally:
            self._held.pop(body, None)

    def _hold(self, body: "_Body") -> None:
        self._held[body] = body.size
        while sum(self._held.values()) > MAX_HELD_BYTES:
            oldest = next((other for other in self._held if other is not body and not other.is_whole), body)
            del self._held[oldest]
            if oldest is body:
                raise _no_room()
            oldest.refuse()


class _Body:
    def __init__(self, receive: Receive) -> None:
        self.size = 0
        self.is_whole = False
        self._receive = receive
        self._is_refused = False
        self._reading: asyncio.Timeout | None = None

    async def receive(self) -> Message:
        if self.is_whole or self.size <= SMALL_BODY_BYTES:
            message = await self._receive()
        else:
            message = await self._receive_unless_refused()
        self.size += len(message.get("body", b""))
        self.is_whole = not message.get("more_body")
        return message

    def refuse(self) -> None:
        self._is_refused = True
        if self._reading is not None:
            self._reading.reschedule(0)

    async def _receive_unless_refused(self) -> Message:
        try:
            async with asyncio.timeout(0 if self._is_refused else None) as self._reading:
                message = await self._receive()
        except TimeoutError:
            raise _no_room() from None
        finally:
            self._reading = None
        if self._is_refused:
            raise _no_room()
        return message


def _no_room() -> Failure:
    message = f"The server holds its limit of {MAX_HELD_BYTES} bytes of requests' bodies: try again shortly."
    return Failure(429, "overloaded", message)


async def _send_in_pieces(reply: bytes, send: Send) -> None:
    """Written whole, it would be copied whole, and a slow reader would look like one that has stopped."""
    for start in range(0, len(reply), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        await send({"type": "http.response.body", "body": reply[start:end], "more_body": end < len(reply)})
