"""Lays a step's chunks out for the decoder kernel, and holds the memory that it works in."""

import contextlib
import mmap
import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from openllm.kernels.decoder import DOWN, OUT, Batch, Workspace, forward
from openllm.kernels.matrix import WIDEST_GROUP, aligned_zeros, round_up
from openllm.kernels.mixers.attention import ROWS_PER_TASK, scratch_size
from openllm.kernels.products import SPARE_ROWS
from openllm.kernels.team import Team
from openllm.kernels.tiles import LANES
from openllm.runners.fused.model import FusedModel
from openllm.runners.layout import Layout
from openllm.runners.step import Chunk

_ADAPTED_ROWS_PER_TASK = 24


class FusedRunner:
    def __init__(self, model: FusedModel, context_length: int, num_threads: int) -> None:
        architecture = model.architecture
        self.vocab_size = architecture.vocab_size
        self.context_length = context_length
        self._model = model
        self._team = Team(num_threads)
        self.block_bytes = model.block_bytes
        self._run_length = max(1, ROWS_PER_TASK // architecture.group_size)
        self._work = self._make_workspace(0)
        self._logits = np.empty((0, round_up(self.vocab_size, LANES)), np.float32)
        # One step now compiles the kernel or loads it, and brings the weights into memory.
        self.allocate(1)
        self.run([Chunk(sequence_id=0, token_ids=[0], start=0, blocks=[0], num_logits=1, num_prompt_tokens=1)])

    def is_paged(self, adapter: str | None) -> bool:
        return True

    def allocate(self, num_blocks: int) -> None:
        # Not np.zeros, whose huge pages would make every head of every layer take 2 MB at its first token.
        memory = mmap.mmap(-1, num_blocks * self.block_bytes, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                memory.madvise(mmap.MADV_NOHUGEPAGE)
        self._cache = np.frombuffer(memory, np.uint8)

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        layout = Layout(chunks)
        token_ids, batch = layout.token_ids, self._batch(layout)
        num_rows, num_wanted = len(token_ids), len(batch.wanted)
        if len(self._work.hidden) < num_rows + SPARE_ROWS:
            self._work = self._make_workspace(round_up(num_rows, 64))
        if len(self._logits) < num_wanted:
            self._logits = np.empty((num_wanted, self._logits.shape[1]), np.float32)
        self._work.hidden[:num_rows, : self._model.embedding.shape[1]] = self._model.embedding[token_ids]
        self._team.run(forward, self._model.weights, self._cache, batch, self._work, self._logits)
        return self._logits[:num_wanted, : self.vocab_size]

    def release(self, sequence_id: int) -> None:
        """A sequence has no state here but its blocks."""

    def close(self) -> None:
        del self._model, self._team, self._cache, self._work, self._logits

    def _batch(self, layout: Layout) -> Batch:
        blocks: list[int] = []
        runs: list[int] = []
        for first, chunk in layout.placed:
            count = len(chunk.token_ids)
            for offset in range(0, count, self._run_length):
                runs += (first + offset, min(self._run_length, count - offset), chunk.start + offset, len(blocks))
            blocks += chunk.blocks
        adapted = [
            (first, min(_ADAPTED_ROWS_PER_TASK, rows.stop - first), self._model.adapter_indices[name])
            for name, rows in layout.adapter_rows.items()
            for first in range(rows.start, rows.stop, _ADAPTED_ROWS_PER_TASK)
        ]
        tables = (_ints(blocks), _ints(runs).reshape(-1, 4), _ints(adapted).reshape(-1, 3), _ints(layout.logit_rows))
        return Batch(*tables, *self._model.architecture.rope.tables(layout.positions))

    def _make_workspace(self, num_rows: int) -> Workspace:
        architecture, weights = self._model.architecture, self._model.weights
        num_rows += SPARE_ROWS

        def rows(width: int) -> NDArray[np.float32]:
            # The odd tile keeps rows from falling on the same cache sets.
            return aligned_zeros(num_rows, round_up(width, WIDEST_GROUP) + LANES)

        widest_rank = int(weights.loras["a"]["num_panels"].max(initial=0)) * LANES
        private_size = max(
            scratch_size(architecture.head_size, architecture.group_size),
            (_ADAPTED_ROWS_PER_TASK + SPARE_ROWS) * widest_rank,
        )
        group_width = architecture.group_size * architecture.head_size
        return Workspace(
            hidden=rows(architecture.hidden_size),
            normed=rows(architecture.hidden_size),
            projected=rows(max(product.columns[-1] for product in architecture.products)),
            attended=rows(architecture.products[OUT].depth),
            activated=rows(architecture.products[DOWN].depth),
            spans=rows(2 * int(weights.matrices["depth"].max())),
            queries=aligned_zeros(architecture.num_kv_heads, num_rows * group_width),
            private=aligned_zeros(self._team.size, round_up(private_size, LANES)),
        )


def _ints(values: Sequence[int] | Sequence[tuple[int, ...]]) -> NDArray[np.int64]:
    return np.array(values, np.int64)
