"""Sorts a step's queries into groups that attend together."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from openllm.runners.layout import Layout
from openllm.runners.step import BLOCK_SIZE

_TILE = 128
"""Queries that attend at once. A long chunk in tiles skips most of the masked half, and its mask stays small."""
_FREE_PADDING = 64
"""Padding of this many keys, or of a quarter, costs less than another call."""

Indices = NDArray[np.int64]


class Tile(NamedTuple):
    """Consecutive queries of one sequence: positions `start` to `end`, packed from `row` on."""

    row: int
    start: int
    end: int
    blocks: Indices


class Group(NamedTuple):
    """Tiles of one size, whose keys are padded to one length."""

    rows: Indices
    """[tiles, queries]"""
    query_positions: Indices
    """[tiles, queries]"""
    key_positions: Indices
    """[tiles, keys]. Padding lies past its tile's last query, so the causal mask hides it."""
    key_slots: Indices
    """[tiles, keys]"""


def written_slots(layout: Layout) -> Indices:
    """Where each row's key and value go."""
    return np.concatenate(
        [
            _slots(np.asarray(chunk.blocks, np.int64), chunk.start + np.arange(len(chunk.token_ids)))
            for _, chunk in layout.placed
        ]
    )


def groups_of(layout: Layout, window: int | None, max_keys: int) -> Iterator[Group]:
    """Cover every query. A group gathers at most `max_keys` keys, unless a single tile has more."""

    def first_key(tile: Tile) -> int:
        return max(0, tile.start - window + 1) if window else 0

    def shape(tile: Tile) -> tuple[int, int]:
        return tile.end - tile.start, tile.end - first_key(tile)

    waiting = sorted(_tiles(layout), key=shape)
    while waiting:
        num_queries, num_keys = shape(waiting[-1])
        fewest_keys = num_keys - max(_FREE_PADDING, num_keys // 4)
        room = max_keys // max(num_keys, num_keys * num_queries // 16)  # Many queries: the mask is what is large.
        tiles = [waiting.pop()]
        while waiting and len(tiles) < room and shape(waiting[-1]) >= (num_queries, fewest_keys):
            tiles.append(waiting.pop())
        yield _group(tiles, [first_key(tile) for tile in tiles], num_queries, num_keys)


def _tiles(layout: Layout) -> Iterator[Tile]:
    for row, chunk in layout.placed:
        blocks, end = np.asarray(chunk.blocks, np.int64), chunk.start + len(chunk.token_ids)
        for start in range(chunk.start, end, _TILE):
            yield Tile(row + start - chunk.start, start, min(start + _TILE, end), blocks)


def _group(tiles: list[Tile], first_keys: list[int], num_queries: int, num_keys: int) -> Group:
    key_positions = np.add.outer(first_keys, np.arange(num_keys))
    # Padding repeats the last key. An unwritten slot may hold NaN, which no mask hides.
    key_slots = [
        _slots(tile.blocks, keys.clip(max=tile.end - 1)) for tile, keys in zip(tiles, key_positions, strict=True)
    ]
    return Group(
        rows=np.add.outer([tile.row for tile in tiles], np.arange(num_queries)),
        query_positions=np.add.outer([tile.start for tile in tiles], np.arange(num_queries)),
        key_positions=key_positions,
        key_slots=np.stack(key_slots),
    )


def _slots(blocks: Indices, positions: Indices) -> Indices:
    return blocks[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
