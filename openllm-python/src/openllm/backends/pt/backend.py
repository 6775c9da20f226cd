"""Chooses a runner, and builds our engine around it."""

import logging
import threading
from typing import Any

import attrs

from openllm.backends.gpu_support import for_torch
from openllm.backends.own_engine import OwnEngineBackend
from openllm.backends.pt.assembly import assemble
from openllm.engine.constraints.grammar import GrammarCompiler
from openllm.machine.devices import detect_machine
from openllm.machine.gpus import is_named
from openllm.runners.choose import choose_runner, with_images
from openllm.runners.pytorch.opening import opening_of
from openllm.store.folders import is_gguf
from openllm.weights.adapters import read_adapter
from openllm_core.backend import ModelSpec, Request, TokenStream
from openllm_core.exceptions import UnsupportedError

logger = logging.getLogger("openllm")


class PtBackend(OwnEngineBackend):
    def __init__(self, spec: ModelSpec) -> None:
        is_for_cpu = (spec.engine.runner == "fused" or is_gguf(spec.files.path)) and not is_named(spec.engine.device)
        if is_gguf(spec.files.path) and spec.engine.device != ("cpu",) and detect_machine().gpus:
            logger.warning("Running on the CPU and not on the GPU, since only ggml computes a GGUF file there.")
        spec = attrs.evolve(spec, engine=spec.engine.updated(device="cpu") if is_for_cpu else for_torch(spec.engine))
        adapters = {name: read_adapter(name, path) for name, path in spec.adapters.items()}
        chosen = choose_runner(spec, adapters)
        runner = with_images(chosen, spec, adapters)
        self.runner_name = chosen.name
        self._spec = spec
        self._model = chosen.model
        self._model_lock = threading.Lock()
        decoder_opening = opening_of(chosen.model)
        salts = {None: b""} | {name: adapter.fingerprint for name, adapter in adapters.items()}
        engine, context_length = assemble(spec, chosen, runner, is_encoder_decoder=bool(decoder_opening))
        super().__init__(
            engine,
            spec.engine,
            vocab_size=runner.vocab_size,
            context_length=context_length,
            salts={name: salt if runner.is_paged(name) else None for name, salt in salts.items()},
            grammars=GrammarCompiler.from_json(spec.tokenizer_json, runner.vocab_size),
            decoder_opening=decoder_opening,
        )
        self._needs_images = chosen.needs_images
        if runner is not chosen.runner:
            self.capabilities |= {"whole_prompts"}

    async def submit(self, request: Request) -> TokenStream:
        if self._needs_images and not request.images:
            raise UnsupportedError("This model answers only about an image: send one in a chat.", param="messages")
        return await super().submit(request)

    @property
    def model(self) -> Any:
        """The transformers model. The fused runner has no use for one, so it is then loaded for the caller."""
        with self._model_lock:
            if self._model is None:
                from openllm.runners.pytorch.model import load_transformers_model

                with self._spec.files.reading():
                    self._model = load_transformers_model(self._spec)
            return self._model

    def close(self) -> None:
        super().close()
        self._model = None
