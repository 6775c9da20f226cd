"""Large JSON, made a piece at a time, so that it holds neither the event loop nor much memory."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Sized
from typing import TypeVar, cast

from pydantic_core import to_json
from starlette.responses import Response, StreamingResponse

from openllm_core.schemas import GenerationOutput

T = TypeVar("T")

PIECE_BYTES = 2**16
_FEW_ROWS = 32

_turns: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = weakref.WeakKeyDictionary()


@contextlib.asynccontextmanager
async def turn() -> AsyncIterator[None]:
    """For work that holds the interpreter, which a thread would hold too.

    One request has it at a time, and a rest as long as the work follows: however many ask, streams get half the time.
    """
    async with _turns.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
        start = time.thread_time()
        try:
            yield
        finally:
            await asyncio.sleep(time.thread_time() - start)


def lazily(items: Iterable[T]) -> list[T]:
    """Stands for a list in a reply. Each item is made as it is encoded, so this can be encoded only once."""
    return cast("list[T]", iter(items))


def has_many_rows(logprobs: Sized | None) -> bool:
    """A delta has few, unless it holds a prompt's, or a whole reply that `best_of` or a hook kept back."""
    return logprobs is not None and len(logprobs) > _FEW_ROWS


def has_many_logprobs(output: GenerationOutput) -> bool:
    return has_many_rows(output.prompt_logprobs) or any(has_many_rows(chunk.logprobs) for chunk in output.outputs)


def to_ascii_json(data: object) -> bytes:
    """ASCII, because some clients split a stream's lines at U+2028 and U+0085 too."""
    return to_json(data, ensure_ascii=True, inf_nan_mode="null")


async def json_pieces(data: object) -> AsyncIterator[bytes]:
    parts = _parts(data)
    piece = _next_piece(parts)  # Most replies end here, and wait for nobody.
    while len(piece) >= PIECE_BYTES:
        yield piece
        async with turn():
            piece = _next_piece(parts)
    yield piece


async def json_response(data: object) -> Response:
    """A long one is made no faster than its client reads it."""
    pieces = json_pieces(data)
    first = await anext(pieces)
    if len(first) < PIECE_BYTES:
        return Response(first + b"".join([piece async for piece in pieces]), media_type="application/json")

    async def all_pieces() -> AsyncIterator[bytes]:
        yield first
        async for piece in pieces:
            yield piece

    return StreamingResponse(all_pieces(), media_type="application/json")


def _next_piece(parts: Iterator[bytes]) -> bytes:
    piece = bytearray()
    for part in parts:
        piece += part
        if len(piece) >= PIECE_BYTES:
            break
    return bytes(piece)


def _parts(data: object) -> Iterator[bytes]:
    """Objects and lists of objects are opened, in search of what is `lazily` made. The items of that stay whole."""
    if isinstance(data, dict):
        yield b"{"
        for number, (key, value) in enumerate(data.items()):
            yield b"%b%b:" % (b"," if number else b"", to_ascii_json(str(key)))
            yield from _parts(value)
        yield b"}"
    elif isinstance(data, list) and data and isinstance(data[0], dict):
        for number, item in enumerate(data):
            yield b"," if number else b"["
            yield from _parts(item)
        yield b"]"
    elif isinstance(data, Iterator):
        yield b"["
        for number, item in enumerate(data):
            yield b"," + to_ascii_json(item) if number else to_ascii_json(item)
        yield b"]"
    else:
        yield to_ascii_json(data)
