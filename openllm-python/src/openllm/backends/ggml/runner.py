"""llama.cpp as a runner of our engine."""

import contextlib
import itertools
from collections.abc import Sequence
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from openllm.backends.ggml.context import Context, Token
from openllm.backends.ggml.model import Model
from openllm.backends.ggml.slots import Slots
from openllm.backends.gpu_support import choose_gpus
from openllm.runners.step import BLOCK_SIZE, CacheNeeds, Chunk
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError

_NUM_SPARE_SLOTS = 64
"""They keep finished sequences for the prefix cache. Each costs a row of logits."""
_MIN_TOKENS_ALONE = 16
"""In an uneven batch each token's attention walks the cells of all its sequences. On a CPU that costs a chunk of this
length more than a pass of its own over the weights."""


class GgmlRunner:
    cache_needs = CacheNeeds()
    image_reader = None

    def __init__(self, path: Path, config: EngineConfig, *, may_map: bool = True) -> None:
        self._config = config
        self._max_slots: int = llama_cpp.llama_max_parallel_sequences()
        if config.max_num_seqs > self._max_slots:
            message = f"llama.cpp runs at most {self._max_slots} sequences at once: lower --max-num-seqs."
            raise UnsupportedError(message, param="max_num_seqs")
        self.gpus = choose_gpus("ggml", config.device)
        model = self.model = Model(path, gpus=self.gpus, may_map=may_map)
        _refuse_unless_decoder(model, path)
        self.vocab_size = model.vocab_size
        self.context_length = _context_length(model)
        self.block_bytes = BLOCK_SIZE * _cached_values(model) * (4 if config.kv_cache_dtype == "float32" else 2)
        self.state_bytes = 0
        """What each running sequence takes beside its blocks."""
        if llama_cpp.llama_model_is_recurrent(model.pointer) or llama_cpp.llama_model_is_hybrid(model.pointer):
            self.state_bytes, token_bytes = _measure_cache(model, config, on_gpu=bool(self.gpus))
            self.block_bytes = BLOCK_SIZE * token_bytes or self.block_bytes
        # A recurrent state cannot be cut, and llama.cpp overwrites the cells that have left a window.
        tests = (llama_cpp.llama_model_is_recurrent, llama_cpp.llama_model_is_hybrid, llama_cpp.llama_model_n_swa)
        self._keeps_every_position = not any(test(model.pointer) for test in tests)

    def is_paged(self, adapter: str | None) -> bool:
        return self._keeps_every_position

    def allocate(self, num_blocks: int, num_seqs: int | None = None) -> None:
        """llama.cpp touches all of its cache at once, a recurrent state for each slot included."""
        num_spare = _NUM_SPARE_SLOTS if self._keeps_every_position else 0
        num_slots = min((num_seqs or self._config.max_num_seqs) + num_spare, self._max_slots)
        num_cells = max(num_blocks * BLOCK_SIZE, num_slots)  # With fewer cells than slots, llama.cpp aborts.
        self._context = Context(
            self.model, self._config, num_cells=num_cells, num_slots=num_slots, on_gpu=bool(self.gpus)
        )
        self._slots = Slots(self._context, num_slots, keeps_finished=self._keeps_every_position)

    def run(self, chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        batches: list[list[Token]] = []
        for stands_alone, group in itertools.groupby(chunks, self._stands_alone):
            runs = [self._tokens_of(chunk) for chunk in group]
            batches += runs if stands_alone else [list(itertools.chain(*runs))]
        return self._context.run(batches)

    def release(self, sequence_id: int) -> None:
        self._slots.release(sequence_id)

    def close(self) -> None:
        self._context.close()
        del self._slots, self._context, self.model

    def _stands_alone(self, chunk: Chunk) -> bool:
        return not self.gpus and len(chunk.token_ids) >= _MIN_TOKENS_ALONE

    def _tokens_of(self, chunk: Chunk) -> list[Token]:
        slot = self._slots.prepare(chunk)
        first_wanted = chunk.start + len(chunk.token_ids) - chunk.num_logits
        numbered = enumerate(chunk.token_ids, chunk.start)
        return [Token(slot, token_id, position, position >= first_wanted) for position, token_id in numbered]


def _context_length(model: Model) -> int:
    """With YaRN, which model cards add to a config while they leave its length as it is."""
    trained: int = llama_cpp.llama_model_n_ctx_train(model.pointer)
    scaling = f"{model.architecture}.rope.scaling"
    if model.metadata.get(f"{scaling}.type") != "yarn":
        return trained
    original = int(model.metadata.get(f"{scaling}.original_context_length", 0))
    return max(trained, int(original * float(model.metadata.get(f"{scaling}.factor", 1))))


def _measure_cache(model: Model, config: EngineConfig, *, on_gpu: bool) -> tuple[int, int]:
    """The bytes for each sequence and for each token. Each recurrent architecture has a formula of its own for them."""
    with contextlib.closing(Context(model, config, num_cells=BLOCK_SIZE, num_slots=1, on_gpu=on_gpu)) as trial:
        trial.compute(0, [0], 0)
        first = trial.held_bytes(0)
        trial.compute(0, [0], 1)
        token_bytes = trial.held_bytes(0) - first
    return first - token_bytes, token_bytes


def _refuse_unless_decoder(model: Model, path: Path) -> None:
    name = model.architecture
    embeds = model.metadata.get(f"{name}.attention.causal") == "false" or f"{name}.pooling_type" in model.metadata
    if embeds or llama_cpp.llama_model_has_encoder(model.pointer) or llama_cpp.llama_model_is_diffusion(model.pointer):
        raise UnsupportedError(
            f"The ggml backend runs only decoders that generate text, and {path.name} ({name}) is not one: "
            "give its Hugging Face checkpoint instead.",
            param="model",
        )


def _cached_values(model: Model) -> int:
    """How many numbers one position takes in the cache. It is an estimate for a model whose layers differ."""
    pointer = model.pointer
    head_size = llama_cpp.llama_model_n_embd(pointer) // max(llama_cpp.llama_model_n_head(pointer), 1)
    keys = [f"{model.architecture}.attention.{kind}_length" for kind in ("key", "value")]
    width = sum(int(model.metadata.get(key, head_size)) for key in keys)
    return int(llama_cpp.llama_model_n_layer(pointer) * max(llama_cpp.llama_model_n_head_kv(pointer), 1) * width)
