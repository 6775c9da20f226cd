"""Two runners over one set of weights: a few adapters' requests go the plain way, and the rest stay paged."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from openllm.runners.step import CacheNeeds, Chunk, Runner

_Run = Callable[[Sequence[Chunk]], NDArray[np.float32]]


class SplitRunner:
    cache_needs = CacheNeeds()
    image_reader = None

    def __init__(self, paged: Runner, plain: Runner, plain_adapters: frozenset[str]) -> None:
        self._paged = paged
        self._plain = plain
        self._plain_adapters = plain_adapters
        self.vocab_size = paged.vocab_size
        self.context_length = min(paged.context_length, plain.context_length)
        self.block_bytes = paged.block_bytes

    def is_paged(self, adapter: str | None) -> bool:
        return adapter not in self._plain_adapters

    def allocate(self, num_blocks: int) -> None:
        self._paged.allocate(num_blocks)
        self._plain.allocate(num_blocks)

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        return run_apart(
            chunks, lambda chunk: self.is_paged(chunk.adapter), self._paged.run, self._plain.run, self.vocab_size
        )

    def release(self, sequence_id: int) -> None:
        self._paged.release(sequence_id)
        self._plain.release(sequence_id)

    def close(self) -> None:
        self._paged.close()
        self._plain.close()


def run_apart(
    chunks: Sequence[Chunk], is_first: Callable[[Chunk], bool], first: _Run, second: _Run, vocab_size: int
) -> NDArray[np.float32]:
    """Give each of two runners its share of a step, and return the rows in the chunks' order."""
    row_is_first = np.repeat([is_first(chunk) for chunk in chunks], [chunk.num_logits for chunk in chunks])
    logits = np.empty((len(row_is_first), vocab_size), np.float32)
    for run, side in ((first, True), (second, False)):
        if share := [chunk for chunk in chunks if is_first(chunk) == side]:
            logits[row_is_first == side] = run(share)
    return logits
