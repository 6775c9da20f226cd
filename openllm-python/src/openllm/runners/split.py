"""Two runners over one set of weights: a few adapters' requests go the plain way, and the rest stay paged."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from openllm.runners.step import CacheNeeds, Chunk, Runner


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
        row_is_paged = np.repeat(
            [self.is_paged(chunk.adapter) for chunk in chunks], [chunk.num_logits for chunk in chunks]
        )
        logits = np.empty((len(row_is_paged), self.vocab_size), np.float32)
        for runner, paged in ((self._paged, True), (self._plain, False)):
            if share := [chunk for chunk in chunks if self.is_paged(chunk.adapter) == paged]:
                logits[row_is_paged == paged] = runner.run(share)
        return logits

    def release(self, sequence_id: int) -> None:
        self._paged.release(sequence_id)
        self._plain.release(sequence_id)

    def close(self) -> None:
        self._paged.close()
        self._plain.close()
