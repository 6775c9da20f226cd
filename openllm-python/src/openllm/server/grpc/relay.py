"""Takes connections from the supervisor's socket, and passes their bytes to gRPC, which listens on a private one.

grpcio cannot adopt a socket, close a silent connection to make room, or tell which host a client asked for. So this
reads just enough HTTP/2 (RFC 9113) to know which calls are open, and to add their `:authority` to their metadata.
"""

import asyncio
import contextlib
import functools
import socket
import ssl
from collections.abc import Coroutine
from pathlib import Path
from typing import Any, NamedTuple, Self, cast
from urllib.parse import quote

import hpack

from openllm.server.connections import Connection, Connections
from openllm.server.limits import MAX_HEAD_BYTES

AUTHORITY_KEY = "openllm-authority"

_PREFACE_BYTES = 24
_FRAME_HEAD_BYTES = 9
_PIECE_BYTES = 2**16
_MAX_AUTHORITY_BYTES = 300
_HEADERS, _RST_STREAM, _CONTINUATION = 1, 3, 9
_END_STREAM, _END_HEADERS, _PADDED, _PRIORITY = 1, 4, 8, 32
_FILES_PER_CONNECTION = 3
"""The client's socket, and both ends of the one to gRPC."""


class Relay:
    def __init__(self, path: Path, tls: ssl.SSLContext | None) -> None:
        self._path = path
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
        link = asyncio.create_task(_Link(connection, reader, writer).run(self._path))
        self._links.add(link)
        link.add_done_callback(self._links.discard)


class _Frame(NamedTuple):
    """The head of one."""

    size: int
    kind: int
    flags: int
    stream: int

    @classmethod
    async def read(cls, reader: asyncio.StreamReader) -> Self:
        head = await reader.readexactly(_FRAME_HEAD_BYTES)
        return cls(int.from_bytes(head[:3]), head[3], head[4], int.from_bytes(head[5:]) & (2**31 - 1))

    def encode(self) -> bytes:
        return self.size.to_bytes(3) + bytes([self.kind, self.flags]) + self.stream.to_bytes(4)

    async def copy(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        head = self.encode()
        for start in range(0, self.size or 1, _PIECE_BYTES):
            writer.write(head + await reader.readexactly(min(_PIECE_BYTES, self.size - start)))
            await writer.drain()
            head = b""


class _Link:
    """One client's connection, and its twin to gRPC."""

    def __init__(self, connection: Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._connection = connection
        self._reader = reader
        self._writer = writer
        self._calls: set[int] = set()

    async def run(self, path: Path) -> None:
        with contextlib.suppress(OSError, EOFError, hpack.HPACKError), contextlib.ExitStack() as ending:
            ending.callback(self._connection.forget)
            ending.callback(self._writer.close)
            preface = await self._reader.readexactly(_PREFACE_BYTES)
            from_grpc, to_grpc = await asyncio.open_unix_connection(path)
            ending.callback(to_grpc.transport.abort)
            to_grpc.write(preface)
            self._connection.wait_for("next request")
            await _until_one_fails(self._pass_calls(to_grpc), self._pass_replies(from_grpc))

    async def _pass_calls(self, to_grpc: asyncio.StreamWriter) -> None:
        decoder, newest = hpack.Decoder(MAX_HEAD_BYTES), 0
        while True:
            frame = await _Frame.read(self._reader)
            if frame.kind == _HEADERS:
                if frame.stream > newest:
                    self._calls.add(newest := frame.stream)
                    self._connection.wait_for(None)
                to_grpc.write(await self._with_authority(frame, decoder))
                await to_grpc.drain()
                await asyncio.sleep(0)  # Decoding is slow, and more may be buffered.
            else:
                await frame.copy(self._reader, to_grpc)
                if frame.kind == _RST_STREAM:
                    self._end_call(frame.stream)

    async def _pass_replies(self, from_grpc: asyncio.StreamReader) -> None:
        while True:
            frame = await _Frame.read(from_grpc)
            await frame.copy(from_grpc, self._writer)
            if frame.kind == _RST_STREAM or (frame.kind == _HEADERS and frame.flags & _END_STREAM):
                self._end_call(frame.stream)

    async def _with_authority(self, frame: _Frame, decoder: hpack.Decoder) -> bytes:
        """A call's header frames as they came, and one more that ends them with our field."""
        frames, block, stream = b"", b"", frame.stream
        while True:
            if len(frames) + frame.size > MAX_HEAD_BYTES or frame.flags & _PADDED:  # gRPC takes no padding either.
                raise ConnectionAbortedError
            payload = await self._reader.readexactly(frame.size)
            frames += frame._replace(flags=frame.flags & ~_END_HEADERS).encode() + payload
            block += payload[5:] if frame.kind == _HEADERS and frame.flags & _PRIORITY else payload
            if frame.flags & _END_HEADERS:
                break
            frame = await _Frame.read(self._reader)
        fields: dict[Any, Any] = dict(decoder.decode(block, raw=True))
        authority = fields.get(b":authority", fields.get(b"host", b""))[:_MAX_AUTHORITY_BYTES]
        # Never indexed, so the table that the client and gRPC share stays as the client knows it.
        field = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(AUTHORITY_KEY, quote(authority, safe=":[]"))])
        return frames + _Frame(len(field), _CONTINUATION, _END_HEADERS, stream).encode() + field

    def _end_call(self, stream: int) -> None:
        self._calls.discard(stream)
        if not self._calls:
            self._connection.wait_for("next request")


async def _until_one_fails(*loops: Coroutine[Any, Any, None]) -> None:
    tasks = [asyncio.create_task(loop) for loop in loops]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
