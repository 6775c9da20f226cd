"""A model that attends both ways, on the fused encoder step. A batch's inputs lie end to end, without padding."""

import functools
import itertools
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from openllm.embedding.transformer import Floats, Input, Work
from openllm.models.encoders.family import TextEncoder
from openllm.runners.fused.builder import MOST_ROWS
from openllm.runners.fused.encoder import load_encoder
from openllm.weights.folder import FolderCheckpoint
from openllm_core.backend import ModelFiles
from openllm_core.engine_config import EngineConfig


class EncoderTransformer:
    runner_name = "fused"
    is_padded = False
    max_batch_tokens = MOST_ROWS

    def __init__(self, description: TextEncoder, files: ModelFiles, engine: EngineConfig, *, firsts_only: bool) -> None:
        self.vocab_size, self.context_length = description.vocab_size, description.context_length
        self._description, self._firsts_only = description, firsts_only
        open_checkpoint = functools.partial(
            FolderCheckpoint, files.path, description.naming, may_change=files.may_change
        )
        self._encoder = load_encoder(description, open_checkpoint, files, "encoder", engine)

    def run(self, batch: Sequence[Input]) -> Work[list[Floats]]:
        lengths = [len(item.token_ids) for item in batch]
        states = yield from self._encoder.pieces(self._embedded(batch, lengths), lengths, firsts_only=self._firsts_only)
        edges = range(len(batch) + 1) if self._firsts_only else itertools.accumulate(lengths, initial=0)
        return [states[start:end] for start, end in itertools.pairwise(edges)]

    def _embedded(self, batch: Sequence[Input], lengths: list[int]) -> Floats:
        description, rows = self._description, self._encoder.rows
        token_ids = _joined(item.token_ids for item in batch)
        x = rows(description.words, token_ids)
        if description.word_scale != 1:
            x *= description.word_scale
        if description.types:
            x += rows(description.types, _joined(item.type_ids or [0] * len(item.token_ids) for item in batch))
        if description.positions:
            x += rows(description.positions, _positions(token_ids, lengths, description.padding_id))
        return x


def _joined(rows: Iterable[Sequence[int]]) -> NDArray[np.int64]:
    return np.fromiter(itertools.chain.from_iterable(rows), np.int64)


def _positions(token_ids: NDArray[np.int64], lengths: list[int], padding_id: int | None) -> NDArray[np.int64]:
    counts = token_ids != (-1 if padding_id is None else padding_id)
    before = np.cumsum(counts) - counts
    before -= np.repeat(before[np.cumsum(lengths) - lengths], lengths)
    return np.asarray(before if padding_id is None else padding_id + (before + 1) * counts)
