"""A model that reads from left to right, on the fused runner. An input holds a cache only while it is read."""

import bisect
import time
from collections import deque
from collections.abc import Sequence

import numpy as np

from openllm.embedding.transformer import Floats, Input, Work
from openllm.engine.pacing import Pacer, token_cost
from openllm.runners.fused.builder import MOST_ROWS
from openllm.runners.fused.runner import FusedRunner, cut_chunk
from openllm.runners.step import Chunk, lone_chunk
from openllm.turns import are_cores_shared
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import ValidationError

_USUAL_CACHE_BYTES = 2**29
"""For inputs that are read together. Each has a recurrent state of its own, however short it is."""


class DecoderTransformer:
    runner_name = "fused"
    is_padded = False
    max_batch_tokens = MOST_ROWS

    def __init__(self, runner: FusedRunner, engine: EngineConfig, *, wants_all: bool) -> None:
        """Unless it `wants_all`, it gives only each input's last state."""
        self._runner, self._wants_all, self._pacer = runner, wants_all, Pacer()
        self._most_blocks = (engine.kv_cache_size or _USUAL_CACHE_BYTES) // runner.block_bytes
        self.vocab_size, self.context_length = runner.vocab_size, runner.context_length
        if engine.kv_cache_size:
            lengths = range(1, self.context_length + 1)
            self.context_length = bisect.bisect(lengths, self._most_blocks, key=self._num_blocks)
        if not self.context_length:
            raise ValidationError("kv_cache_size has no room for one token: raise it.", param="kv_cache_size")

    def run(self, batch: Sequence[Input]) -> Work[list[Floats]]:
        results: list[Floats] = []
        waiting = deque(batch)
        try:
            while waiting:
                results += yield from self._read(self._admit(waiting))
        finally:
            self._runner.allocate(0)  # A long input's cache is given back.
        return results

    def _num_blocks(self, length: int) -> int:
        return lone_chunk(self._runner.cache_needs, range(length), 1)[1]

    def _admit(self, waiting: deque[Input]) -> list[Chunk]:
        chunks: list[Chunk] = []
        used = 0
        while waiting:
            token_ids = waiting[0].token_ids
            chunk, size = lone_chunk(
                self._runner.cache_needs, token_ids, len(token_ids) if self._wants_all else 1, used
            )
            if chunks and used + size > self._most_blocks:
                break
            chunks.append(chunk)
            used += size
            waiting.popleft()
        self._runner.allocate(used)
        return chunks

    def _read(self, chunks: list[Chunk]) -> Work[list[Floats]]:
        waiting, pieces = deque(chunks), []
        while waiting:
            yield
            step, work = self._next_step(waiting)
            start = time.perf_counter()
            pieces.append(self._runner.run(step).copy())
            self._pacer.observe(work, time.perf_counter() - start)
        return np.split(np.concatenate(pieces), np.cumsum([chunk.num_logits for chunk in chunks[:-1]], dtype=int))

    def _next_step(self, waiting: deque[Chunk]) -> tuple[list[Chunk], float]:
        """Where another model may ask for the cores at any time, a step is as short as beside a running stream."""
        budget = self._pacer.prefill_budget(decode_work=int(are_cores_shared()))
        step: list[Chunk] = []
        work = 0.0
        while waiting and work < budget:
            chunk = waiting.popleft()
            cost = token_cost(chunk.start)
            if (room := max(1, int((budget - work) / cost))) < len(chunk.token_ids):
                chunk, rest = cut_chunk(chunk, room)
                waiting.appendleft(rest)
                return [*step, chunk], work + room * cost
            step.append(chunk)
            work += len(chunk.token_ids) * cost
        return step, work
