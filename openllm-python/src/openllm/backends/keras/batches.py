"""Pads a step's chunks into batches of a few shapes, since each shape is compiled when it is first met."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from openllm.runners.step import BLOCK_SIZE, Chunk

WIDTHS = (1, 4, 16, 64, 128)
"""Tokens in a row. A longer chunk is cut into several."""
MIN_SPAN = 128
"""The fewest positions that a row attends to. Spans and numbers of rows are powers of two."""
_MAX_TOKENS = 256
_MAX_POSITIONS = 8192
"""Over all rows of a batch, unless one alone has more. A layer copies their keys and values."""

NUM_SPARE_SLOTS = 2
_ZEROS, _WASTE = -2, -1
"""The slots that padding reads and writes. A stale infinity would pass through the attention's mask as NaN."""


class Piece(NamedTuple):
    """The part of a chunk that fills one row."""

    number: int
    """The chunk's place in the step."""
    token_ids: Sequence[int]
    start: int
    blocks: Sequence[int]

    @property
    def width(self) -> int:
        return next(width for width in WIDTHS if width >= len(self.token_ids))

    @property
    def span(self) -> int:
        return power_of_two(max(self.start + self.width, MIN_SPAN))


class Batch(NamedTuple):
    token_ids: NDArray[np.int32]
    starts: NDArray[np.int32]
    reads: NDArray[np.int32]
    """The cache's slot for each position of each row."""
    writes: NDArray[np.int32]
    """The slot for each token."""


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def groups_of(chunks: Sequence[Chunk]) -> Iterator[list[Piece]]:
    """The pieces of each batch, the one that reaches farthest first. A chunk's pieces come in their order."""
    longest = WIDTHS[-1]
    for offset in range(0, max(len(chunk.token_ids) for chunk in chunks), longest):
        by_width = defaultdict(list)
        for number, chunk in enumerate(chunks):
            if token_ids := chunk.token_ids[offset : offset + longest]:
                piece = Piece(number, token_ids, chunk.start + offset, chunk.blocks)
                by_width[piece.width].append(piece)
        for width, pieces in by_width.items():
            pieces.sort(key=lambda piece: -piece.start)
            while pieces:
                num_rows = max(min(_MAX_TOKENS // width, _MAX_POSITIONS // pieces[0].span), 1)
                yield pieces[:num_rows]
                del pieces[:num_rows]


def batch_of(pieces: Sequence[Piece], num_slots: int) -> Batch:
    """`num_slots` counts the spare ones, which come last."""
    num_rows, width, span = power_of_two(len(pieces)), pieces[0].width, pieces[0].span
    batch = Batch(
        token_ids=np.zeros((num_rows, width), np.int32),
        starts=np.zeros(num_rows, np.int32),
        reads=np.full((num_rows, span), num_slots + _ZEROS, np.int32),
        writes=np.full((num_rows, width), num_slots + _WASTE, np.int32),
    )
    for row, (_, token_ids, start, blocks) in enumerate(pieces):
        slots = np.add.outer(np.multiply(blocks, BLOCK_SIZE), np.arange(BLOCK_SIZE)).ravel()
        batch.token_ids[row, : len(token_ids)] = token_ids
        batch.starts[row] = start
        batch.reads[row, :start] = slots[:start]
        batch.writes[row, : len(token_ids)] = slots[start : start + len(token_ids)]
    return batch
