"""A llama.cpp context: the KV cache, and the batches that are computed into it."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from openllm.backends.ggml.model import Model, logged_errors
from openllm.machine.cpus import usable_cpus
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GenerationError, ModelLoadError

_BATCH_SIZE = 2048


class Token(NamedTuple):
    slot: int
    token_id: int
    position: int
    wants_logits: bool


class Context:
    def __init__(self, model: Model, config: EngineConfig, *, num_cells: int, num_slots: int, on_gpu: bool) -> None:
        options = llama_cpp.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_batch = num_cells, num_slots, _BATCH_SIZE
        options.n_threads = options.n_threads_batch = config.threads or usable_cpus()
        options.kv_unified = True  # One pool of cells, and not an equal share for each slot.
        options.op_offload = on_gpu
        if config.kv_cache_dtype == "float32":
            options.type_k = options.type_v = llama_cpp.GGML_TYPE_F32
            options.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED  # It would round them to 16 bits.
        with logged_errors() as reason:
            pointer = llama_cpp.llama_init_from_model(model.pointer, options)
        if pointer is None:
            cure = "Lower --max-model-len or --kv-cache-size."
            raise ModelLoadError(f"llama.cpp cannot set up a KV cache of {num_cells} tokens ({reason()}). {cure}")
        self._model = model
        self._pointer: Any = pointer
        self._memory: Any = llama_cpp.llama_get_memory(pointer)
        self._batch: Any = llama_cpp.llama_batch_ext_init(pointer)
        self._batch_size: int = llama_cpp.llama_n_batch(pointer)

    def drop(self, slot: int, start: int, end: int) -> None:
        if not llama_cpp.llama_memory_seq_rm(self._memory, slot, start, end):
            raise GenerationError(f"llama.cpp cannot step back in a {self._model.architecture} model.")

    def share(self, source: int, target: int, start: int, end: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)

    def compute(self, slot: int, token_ids: Sequence[int], start: int) -> None:
        self.run([[Token(slot, token_id, position, False) for position, token_id in enumerate(token_ids, start)]])

    def run(self, batches: Sequence[Sequence[Token]]) -> NDArray[np.float32]:
        """Compute one batch after another, and return the wanted logits, which may lie in llama.cpp's own buffer."""
        size = self._batch_size
        parts = [tokens[start : start + size] for tokens in batches for start in range(0, len(tokens), size)]
        if len(parts) == 1:
            return self._run_batch(parts[0])
        return np.vstack([self._run_batch(tokens).copy() for tokens in parts])

    def held_bytes(self, slot: int) -> int:
        """The size of all that the cache holds for a slot."""
        return int(llama_cpp.llama_state_seq_get_size(self._pointer, slot))

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self._batch)
        llama_cpp.llama_free(self._pointer)

    def _run_batch(self, tokens: Sequence[Token]) -> NDArray[np.float32]:
        batch, num_rows = self._batch, 0
        llama_cpp.llama_batch_ext_clear(batch)
        for slot, token_id, position, wants_logits in tokens:
            index = llama_cpp.llama_batch_ext_add_token(batch, slot, token_id)
            llama_cpp.llama_batch_ext_set_pos(batch, index, ctypes.pointer(llama_cpp.llama_pos(position)))
            if wants_logits:
                llama_cpp.llama_batch_ext_set_output_logits(batch, index, True)
                num_rows += 1
        with logged_errors() as reason:
            status = llama_cpp.llama_process(self._pointer, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, batch)
        if status:
            raise GenerationError(f"llama.cpp failed to compute a step, with status {status} ({reason()}).")
        shape = (num_rows, self._model.vocab_size)
        if not num_rows:
            return np.empty(shape, np.float32)
        logits: NDArray[np.float32] = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._pointer), shape)
        return logits
