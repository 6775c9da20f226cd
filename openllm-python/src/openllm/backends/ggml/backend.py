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
from openllm.engine.memory import asked_length, fit_context, num_resident_blocks
from openllm.engine.speculation.speculator import Speculator
from openllm.engine.step import BLOCK_SIZE
from openllm_core.backend import ModelSpec

logger = logging.getLogger("openllm")


class GgmlBackend(OwnEngineBackend):
    def __init__(self, spec: ModelSpec) -> None:
        path, config = spec.files.path, spec.engine
        runner = GgmlRunner(path, config)
        full_length = asked_length(config.max_model_len, runner.context_length)
        pool = BlockPool(num_resident_blocks(config, runner.block_bytes, full_length, path.stat().st_size))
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
