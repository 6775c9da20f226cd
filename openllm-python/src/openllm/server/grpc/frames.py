"""HTTP/2's frames (RFC 9113), as far as the relay reads and writes them."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from typing import NamedTuple, Self

import hpack

DATA, HEADERS, RST_STREAM, CONTINUATION = 0, 1, 3, 9
END_STREAM, END_HEADERS, PADDED, PRIORITY = 1, 4, 8, 32
NO_ERROR, CANCEL = 0, 8

_HEAD_BYTES = 9
_PIECE_BYTES = 2**16


class Frame(NamedTuple):
    """The head of one."""

    size: int
    kind: int
    flags: int
    stream: int

    @classmethod
    async def read(cls, reader: asyncio.StreamReader) -> Self:
        head = await reader.readexactly(_HEAD_BYTES)
        return cls(int.from_bytes(head[:3]), head[3], head[4], int.from_bytes(head[5:]) & (2**31 - 1))

    def encode(self) -> bytes:
        return self.size.to_bytes(3) + bytes([self.kind, self.flags]) + self.stream.to_bytes(4)

    async def pieces(self, reader: asyncio.StreamReader) -> AsyncIterator[tuple[Self, bytes]]:
        """A DATA frame as several, so that none is held whole, and others can come between them."""
        for start in range(0, self.size or 1, _PIECE_BYTES):
            size = min(_PIECE_BYTES, self.size - start)
            flags = self.flags if start + size == self.size else 0
            yield self._replace(size=size, flags=flags), await reader.readexactly(size)


def header_frame(kind: int, flags: int, stream: int, fields: Mapping[str, str]) -> bytes:
    """Never indexed, so the table that the client and gRPC share stays as both know it."""
    block = hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*field) for field in fields.items()])
    return Frame(len(block), kind, flags | END_HEADERS, stream).encode() + block


def reset_frame(stream: int, code: int) -> bytes:
    return Frame(4, RST_STREAM, 0, stream).encode() + code.to_bytes(4)
