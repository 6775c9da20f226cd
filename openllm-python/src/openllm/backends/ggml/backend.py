"""Builds our engine around llama.cpp."""

import logging
import threading
from typing import Any

import llama_cpp

from openllm.backends.ggml.runner import GgmlRunner
from openllm.backends.ggml.tokenizer import GgufTokenizer
from openllm.backends.own_engine import OwnEngineBackend
from openllm.engine.blocks import BlockPool
from openllm.engine.engine import Engine
from openllm.engine.grammar import GrammarCompiler
from openllm.engine.memory import asked_length, fit_context, plan_pool
from openllm.engine.sequence import blocks_for
from openllm.engine.speculation.speculator import Speculator
from openllm.engine.step import BLOCK_SIZE
from openllm_core.backend import ModelSpec

logger = logging.getLogger("openllm")

_DEFAULT_CACHE_TOKENS = 16384
"""All of the cache is resident from the start, so by default it is smaller than the pt backend's."""


class GgmlBackend(OwnEngineBackend):
    def __init__(self, spec: ModelSpec) -> None:
        path, config = spec.files.path, spec.engine
        runner = GgmlRunner(path, config)
        full_length = asked_length(config.max_model_len, runner.context_length)
        pool = BlockPool(_num_blocks(spec, runner.block_bytes, full_length))
        runner.allocate(pool.num_blocks)
        where = "the GPU" if runner.gpus else "the CPU"
        message = "The model runs on llama.cpp, on %s. The KV cache holds %d tokens."
        logger.info(message, where, pool.num_blocks * BLOCK_SIZE)
        super().__init__(
            Engine(runner, pool, config.max_num_seqs, Speculator(prompt_lookup=config.prompt_lookup is not False)),
            config,
            vocab_size=runner.vocab_size,
            context_length=fit_context(full_length, pool.num_blocks * BLOCK_SIZE),
            salts={None: b"" if runner.is_paged(None) else None},
            grammars=GrammarCompiler(lambda: GgufTokenizer(path).for_grammars()),
        )
        self._path = path
        self._model: llama_cpp.Llama | None = None
        self._model_lock = threading.Lock()

    @property
    def model(self) -> Any:
        """A `llama_cpp.Llama` of the same file, made for the caller. The engine's context is not for sharing."""
        with self._model_lock:
            if self._model is None:
                self._model = llama_cpp.Llama(str(self._path), n_ctx=self.context_length, verbose=False)
            return self._model

    def close(self) -> None:
        super().close()
        self._model = None


def _num_blocks(spec: ModelSpec, block_bytes: int, full_length: int) -> int:
    config = spec.engine
    planned = plan_pool(config, block_bytes, full_length, num_weight_bytes=spec.files.path.stat().st_size).num_blocks
    if config.kv_cache_size is not None:
        return planned
    num_tokens = max(_DEFAULT_CACHE_TOKENS, config.max_model_len or 0)
    return min(planned, blocks_for(num_tokens), config.max_num_seqs * blocks_for(full_length))
