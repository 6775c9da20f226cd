"""Holds the bodies of HTTP requests to the worker's `Budget`."""

import asyncio
from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from openllm.server.budget import Budget
from openllm.server.errors import Failure
from openllm.server.limits import SMALL_BODY_BYTES

_PIECE_BYTES = 2**18


class BodyBudget:
    """ASGI middleware. A small body always passes."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._budget = Budget[_Body]()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = _Body(receive)

        async def receive_within_budget() -> Message:
            message = await body.receive()
            if message["type"] == "http.request" and body.size > SMALL_BODY_BYTES:
                for refused, reason in self._budget.hold(body):
                    refused.refuse(reason)
                body.check()
            return message

        def send_reply(message: Message) -> Awaitable[None]:
            if message.get("more_body") or len(message.get("body", b"")) <= _PIECE_BYTES:
                return send(message)
            return _send_in_pieces(message["body"], send)

        try:
            await self._app(scope, receive_within_budget, send_reply)
        finally:
            self._budget.release(body)


class _Body:
    def __init__(self, receive: Receive) -> None:
        self.size = 0
        self.is_whole = False
        self._receive = receive
        self._refusal = ""
        self._reading: asyncio.Timeout | None = None

    async def receive(self) -> Message:
        if self.is_whole or self.size <= SMALL_BODY_BYTES:
            message = await self._receive()
        else:
            message = await self._receive_unless_refused()
        self.size += len(message.get("body", b""))
        self.is_whole = not message.get("more_body")
        return message

    def check(self) -> None:
        if self._refusal:
            raise Failure(429, "overloaded", self._refusal)

    def refuse(self, reason: str) -> None:
        self._refusal = reason
        if self._reading is not None:
            self._reading.reschedule(0)

    async def _receive_unless_refused(self) -> Message:
        try:
            async with asyncio.timeout(0 if self._refusal else None) as self._reading:
                message = await self._receive()
        except TimeoutError:
            self.check()
            raise
        finally:
            self._reading = None
        self.check()
        return message


async def _send_in_pieces(reply: bytes, send: Send) -> None:
    """Written whole, it would be copied whole, and a slow reader would look like one that has stopped."""
    for start in range(0, len(reply), _PIECE_BYTES):
        end = start + _PIECE_BYTES
        await send({"type": "http.response.body", "body": reply[start:end], "more_body": end < len(reply)})
