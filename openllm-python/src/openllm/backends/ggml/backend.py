"""Builds our engine around llama.cpp."""

import logging
import shutil
import tempfile
import threading
import weakref
from pathlib import Path
from typing import Any

import llama_cpp

from openllm.backends.ggml.cache_type import with_cache_type
from openllm.backends.ggml.model import Model
from openllm.backends.ggml.runner import GgmlRunner
from openllm.backends.ggml.tokenizer import GgmlTokenizer
from openllm.backends.own_engine import OwnEngineBackend
from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.budget import fit_context, num_resident_blocks, num_states
from openllm.engine.cache.cache import Cache
from openllm.engine.constraints.grammar import GrammarCompiler
from openllm.engine.engine import Engine
from openllm.engine.speculation.speculator import Speculator
from openllm.models.config_values import asked_length
from openllm.runners.step import BLOCK_SIZE
from openllm.store.selection import gguf_parts
from openllm_core.backend import ModelSpec

logger = logging.getLogger("openllm")


class GgmlBackend(OwnEngineBackend):
    def __init__(self, spec: ModelSpec) -> None:
        files, config = spec.files, with_cache_type(spec.engine, spec.files)
        runner = GgmlRunner(files.path, config, may_map=not files.may_change)
        full_length = asked_length(config.max_model_len, runner.context_length)
        parts = [files.path.with_name(name) for name in gguf_parts(files.path.name)]
        num_mapped = 0 if files.may_change else sum(part.stat().st_size for part in parts)
        if (num_seqs := num_states(config, runner.state_bytes, num_mapped)) < config.max_num_seqs:
            message = "%d sequences run at once, as each has a state of %d MiB. For more, raise kv_cache_size."
            logger.warning(message, num_seqs, runner.state_bytes // 2**20)
            config = config.updated(max_num_seqs=num_seqs)
        pool = BlockPool(num_resident_blocks(config, runner.block_bytes, full_length, num_mapped, runner.state_bytes))
        runner.allocate(pool.num_blocks, num_seqs)
        vocabulary_file = (
            self._keep_vocabulary(runner.model, parts) / files.path.name if files.may_change else files.path
        )
        where = "the GPU" if runner.gpus else "the CPU"
        message = "The model runs on llama.cpp, on %s. The KV cache holds %d tokens."
        logger.info(message, where, pool.num_blocks * BLOCK_SIZE)
        super().__init__(
            Engine(
                runner, Cache(pool), config.max_num_seqs, Speculator(prompt_lookup=config.prompt_lookup is not False)
            ),
            config,
            vocab_size=runner.vocab_size,
            context_length=fit_context(full_length, pool.num_blocks * BLOCK_SIZE),
            salts={None: b"" if runner.is_paged(None) else None},
            grammars=GrammarCompiler(lambda: GgmlTokenizer(vocabulary_file).for_grammars()),
        )
        self._files = files
        self._model: llama_cpp.Llama | None = None
        self._model_lock = threading.Lock()

    @property
    def model(self) -> Any:
        """A `llama_cpp.Llama` of the same file, made for the caller. The engine's context is not for sharing."""
        with self._model_lock:
            if self._model is None:
                with self._files.reading():
                    path, may_map = str(self._files.path), not self._files.may_change
                    self._model = llama_cpp.Llama(path, n_ctx=self.context_length, use_mmap=may_map, verbose=False)
            return self._model

    def close(self) -> None:
        super().close()
        self._model = None

    def _keep_vocabulary(self, model: Model, parts: list[Path]) -> Path:
        """Constraints read it later and in another process, by when the user's file may be another."""
        folder = Path(tempfile.mkdtemp(prefix="openllm-vocabulary-"))
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        model.copy_headers(parts, folder)
        return folder
