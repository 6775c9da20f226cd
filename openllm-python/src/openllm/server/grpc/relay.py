"""Takes connections from the supervisor's socket, and passes their bytes to gRPC, which listens on a private one.

grpcio cannot adopt a socket, close a silent connection to make room, or tell which host a client asked for. So this
reads just enough HTTP/2 (RFC 9113) to know which calls are open, to cap what they send, and to add their `:authority`
to their metadata.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

import attrs
import grpc
import hpack

from openllm.server.budget import Budget
from openllm.server.connections import Connection, Connections
from openllm.server.grpc import frames
from openllm.server.grpc.frames import Frame
from openllm.server.keys import ApiKeys
from openllm.server.limits import MAX_HEAD_BYTES, SMALL_BODY_BYTES
from openllm_client.proto import ERROR_CODE_KEY

AUTHORITY_KEY = "openllm-authority"

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_MAX_AUTHORITY_BYTES = 300
_MAX_KEYLESS_BYTES = 4 * 2**10
"""Of the calls without a key that are open on one connection, together. Health's requests have a few bytes."""
_HEALTH, _REFLECTION = b"/grpc.health.", b"/grpc.reflection."
_FILES_PER_CONNECTION = 3
"""The client's socket, and both ends of the one to gRPC."""


class Relay:
    def __init__(self, path: Path, tls: ssl.SSLContext | None, keys: ApiKeys, *, takes_images: bool = False) -> None:
        self._path = path
        self._keys = keys
        self._budget = Budget[_Call](takes_images=takes_images)
        self._connections = Connections(self._new_protocol, tls, files_each=_FILES_PER_CONNECTION)
        self._links: set[asyncio.Task[None]] = set()

    async def accept(self, listener: socket.socket) -> None:
        """Until cancelled."""
        await self._connections.accept(listener)

    async def finish(self, seconds: float) -> None:
        """Once gRPC has stopped, pass on the last of what it wrote."""
        if self._links:
            await asyncio.wait(self._links, timeout=seconds)

    def _new_protocol(self, connection: Connection) -> asyncio.Protocol:
        return asyncio.StreamReaderProtocol(asyncio.StreamReader(), functools.partial(self._connected, connection))

    def _connected(self, connection: Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection.transport = cast(asyncio.Transport, writer.transport)
        link = asyncio.create_task(_Link(connection, reader, writer, self._keys, self._budget).run(self._path))
        self._links.add(link)
        link.add_done_callback(self._links.discard)


@attrs.define(eq=False)
class _Call:
    path: bytes
    has_key: bool
    refuse: Callable[[str, str], None]
    """Ends it with an error's code and message."""
    size: int = 0
    is_whole: bool = False
    has_reply_begun: bool = False
    ended: asyncio.Event = attrs.Factory(asyncio.Event)

    @property
    def is_work(self) -> bool:
        return self.has_key and not self.path.startswith((_HEALTH, _REFLECTION))


class _Link:
    """One client's connection, and its twin to gRPC. Only whole frames are written, so ours fit in at any time."""

    def __init__(
        self,
        connection: Connection,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        keys: ApiKeys,
        budget: Budget[_Call],
    ) -> None:
        self._connection = connection
        self._reader = reader
        self._writer = writer
        self._keys = keys
        self._budget = budget
        self._calls: dict[int, _Call] = {}
        self._is_reading_head = False
        self._to_grpc: asyncio.StreamWriter

    async def run(self, path: Path) -> None:
        with contextlib.suppress(OSError, EOFError, hpack.HPACKError), contextlib.ExitStack() as ending:
            ending.callback(self._release_calls)
            ending.callback(self._connection.forget)
            ending.callback(self._writer.close)
            preface = await self._reader.readexactly(len(_PREFACE))
            from_grpc, self._to_grpc = await asyncio.open_unix_connection(path)
            ending.callback(self._to_grpc.transport.abort)
            self._to_grpc.write(preface)
            self._set_clock()
            if preface == _PREFACE:
                await _until_one_fails(self._pass_calls(), self._pass_replies(from_grpc))
            else:  # gRPC greets it and hangs up. From the greeting, a client that tried TLS learns its mistake.
                await self._pass_replies(from_grpc)

    async def _pass_calls(self) -> None:
        decoder, newest = hpack.Decoder(MAX_HEAD_BYTES), 0
        while True:
            frame = await Frame.read(self._reader)
            if frame.kind == frames.HEADERS:
                await self._pass_head(frame, decoder, is_new=frame.stream > newest)
                newest = max(newest, frame.stream)
                await asyncio.sleep(0)  # Decoding is slow, and more may be buffered.
            elif frame.kind == frames.DATA and not frame.flags & frames.PADDED:
                async for piece, payload in frame.pieces(self._reader):
                    await self._count(piece)
                    await _send(self._to_grpc, piece.encode() + payload)  # gRPC discards those of an ended call.
                await asyncio.sleep(0)  # Counting is slow too, beside many calls.
            elif frame.kind == frames.DATA or frame.size > MAX_HEAD_BYTES:  # gRPC takes no padding either.
                raise ConnectionAbortedError
            else:
                await _send(self._to_grpc, frame.encode() + await self._reader.readexactly(frame.size))
                if frame.kind == frames.RST_STREAM:
                    self._end_call(frame.stream)

    async def _pass_replies(self, from_grpc: asyncio.StreamReader) -> None:
        while True:
            frame = last = await Frame.read(from_grpc)
            if frame.kind == frames.DATA:
                async for piece, payload in frame.pieces(from_grpc):
                    await _send(self._writer, piece.encode() + payload)
                continue
            whole = frame.encode() + await from_grpc.readexactly(frame.size)
            while frame.kind == frames.HEADERS and not last.flags & frames.END_HEADERS:
                last = await Frame.read(from_grpc)
                whole += last.encode() + await from_grpc.readexactly(last.size)
            if frame.kind == frames.RST_STREAM or (frame.kind == frames.HEADERS and frame.flags & frames.END_STREAM):
                self._end_call(frame.stream)
            elif frame.kind == frames.HEADERS and (call := self._calls.get(frame.stream)):
                call.has_reply_begun = True
            await _send(self._writer, whole)

    async def _pass_head(self, frame: Frame, decoder: hpack.Decoder, *, is_new: bool) -> None:
        """A call's header frames as they came, and one more that ends them with our field."""
        if frame.stream % 2 == 0:  # Not a client's number: gRPC would ignore the call, and never end it.
            raise ConnectionAbortedError
        self._is_reading_head = True
        self._set_clock()
        passed, block = await self._read_head(frame)
        fields: dict[Any, Any] = dict(decoder.decode(block, raw=True))
        if is_new:
            caller = self._keys.identify(fields.get(b"authorization", b""), fields.get(b"x-api-key", b""))
            refuse = functools.partial(self._refuse, frame.stream)
            self._calls[frame.stream] = _Call(fields.get(b":path", b""), caller is not None, refuse)
        self._is_reading_head = False
        self._set_clock()
        authority = fields.get(b":authority", fields.get(b"host", b""))[:_MAX_AUTHORITY_BYTES]
        ours = {AUTHORITY_KEY: quote(authority, safe=":[]")}
        await _send(self._to_grpc, passed + frames.header_frame(frames.CONTINUATION, 0, frame.stream, ours))

    async def _read_head(self, frame: Frame) -> tuple[bytes, bytes]:
        """Its frames, left open for one more, and the block of fields in them."""
        passed, block = b"", b""
        while True:
            if len(passed) + frame.size > MAX_HEAD_BYTES or frame.flags & frames.PADDED:
                raise ConnectionAbortedError
            payload = await self._reader.readexactly(frame.size)
            passed += frame._replace(flags=frame.flags & ~frames.END_HEADERS).encode() + payload
            block += payload[5:] if frame.kind == frames.HEADERS and frame.flags & frames.PRIORITY else payload
            if frame.flags & frames.END_HEADERS:
                return passed, block
            frame = await Frame.read(self._reader)

    async def _count(self, piece: Frame) -> None:
        if not (call := self._calls.get(piece.stream)):
            return
        call.size += piece.size
        call.is_whole = bool(piece.flags & frames.END_STREAM)
        # By the connection, or a thousand small messages would pass where one large one does not.
        size = sum(other.size for other in self._calls.values() if other.has_key == call.has_key)
        if call.has_key:
            if size > SMALL_BODY_BYTES:
                for refused, reason in self._budget.hold(call):
                    refused.refuse("overloaded", reason)
        elif size > _MAX_KEYLESS_BYTES:
            if call.path.startswith(_HEALTH):
                call.refuse("body_too_large", f"Calls without a key may send {_MAX_KEYLESS_BYTES} bytes at most.")
            await call.ended.wait()  # The gate refuses any other, and says why.

    def _refuse(self, stream: int, code: str, message: str) -> None:
        head = {} if self._calls[stream].has_reply_begun else {":status": "200", "content-type": "application/grpc"}
        status = grpc.StatusCode.RESOURCE_EXHAUSTED.value[0]
        fields = head | {"grpc-status": str(status), "grpc-message": message, ERROR_CODE_KEY: code}
        if not self._writer.is_closing():
            trailers = frames.header_frame(frames.HEADERS, frames.END_STREAM, stream, fields)
            self._writer.write(trailers + frames.reset_frame(stream, frames.NO_ERROR))
        if not self._to_grpc.is_closing():
            self._to_grpc.write(frames.reset_frame(stream, frames.CANCEL))
        self._end_call(stream)

    def _end_call(self, stream: int) -> None:
        if call := self._calls.pop(stream, None):
            self._budget.release(call)
            call.ended.set()
            self._set_clock()

    def _release_calls(self) -> None:
        while self._calls:
            self._budget.release(self._calls.popitem()[1])

    def _set_clock(self) -> None:
        if any(call.is_work for call in self._calls.values()):
            self._connection.wait_for(None)
        elif self._is_reading_head:
            self._connection.wait_for("head")
        else:
            self._connection.wait_for("watcher" if self._calls else "next request")


async def _send(writer: asyncio.StreamWriter, data: bytes) -> None:
    writer.write(data)
    await writer.drain()


async def _until_one_fails(*loops: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
