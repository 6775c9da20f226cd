"""keras-hub as a runner of our engine."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from openllm.backends.keras.architectures import Config
from openllm.backends.keras.backbone import load_backbone
from openllm.backends.keras.batches import NUM_SPARE_SLOTS, batch_of, groups_of, power_of_two
from openllm.backends.keras.decoder import Decoder
from openllm.backends.keras.framework import Framework
from openllm.runners.step import BLOCK_SIZE, CacheNeeds, Chunk


class KerasRunner:
    cache_needs = CacheNeeds()
    image_reader = None

    def __init__(self, framework: Framework, folder: Path, config: Config, *, dtype: str, device: str) -> None:
        self.device = device
        with keras.device(device):
            self.backbone = load_backbone(folder, config, dtype)
            self._decoder = Decoder(framework, self.backbone, config)
        self.vocab_size: int = config["vocab_size"]
        self.context_length: int = config.get("n_positions") or config["max_position_embeddings"]
        self.block_bytes = BLOCK_SIZE * self._decoder.slot_bytes

    def is_paged(self, adapter: str | None) -> bool:
        return True

    def allocate(self, num_blocks: int) -> None:
        """XLA touches all of the cache at once."""
        self._num_slots = num_blocks * BLOCK_SIZE + NUM_SPARE_SLOTS
        with keras.device(self.device):
            self._decoder.allocate(self._num_slots)

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        with keras.device(self.device):
            rows = self._wanted_hidden_states(chunks)
            if not rows:
                return np.empty((0, self.vocab_size), np.float32)
            padded = rows + rows[:1] * (power_of_two(len(rows)) - len(rows))
            return self._decoder.logits(np.stack(padded))[: len(rows)].copy()  # The framework's own are read-only.

    def release(self, sequence_id: int) -> None:
        """A sequence has no state but its blocks."""

    def close(self) -> None:
        del self._decoder, self.backbone

    def _wanted_hidden_states(self, chunks: Sequence[Chunk]) -> list[NDArray[Any]]:
        by_chunk: list[list[NDArray[Any]]] = [[] for _ in chunks]
        for pieces in groups_of(chunks):
            hidden = self._decoder.hidden_states(batch_of(pieces, self._num_slots))
            for row, piece in enumerate(pieces):
                by_chunk[piece.number].extend(hidden[row, : len(piece.token_ids)])
        return [
            row for chunk, rows in zip(chunks, by_chunk, strict=True) for row in rows[len(rows) - chunk.num_logits :]
        ]
