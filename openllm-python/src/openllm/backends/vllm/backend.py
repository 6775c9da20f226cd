"""Starts the host process, and queues requests for it."""

import asyncio
import logging
import threading
from typing import Any

import attrs

from openllm.backends.vllm.dispatcher import Dispatcher
from openllm.backends.vllm.images import Pictures, pictures_in
from openllm.backends.vllm.messages import Load
from openllm.backends.vllm.process import HostProcess, host_environment
from openllm.engine.constraints.grammar import Grammar, GrammarCompiler, compile_constraint
from openllm.forks import finalize
from openllm.machine.devices import detect_machine, select_gpus
from openllm_core.backend import BackendStats, ModelSpec, Request, TokenStream
from openllm_core.exceptions import UnsupportedError

logger = logging.getLogger("openllm")

_POLL_SECONDS = 0.02


class VllmBackend:
    def __init__(self, spec: ModelSpec) -> None:
        engine, machine = spec.engine, detect_machine()
        gpus = select_gpus(machine.gpus, engine.device)
        portable = attrs.evolve(spec, tokenizer_json=None, loader_kwargs=dict(spec.loader_kwargs))
        host = HostProcess(host_environment(engine, machine, gpus))
        loaded = host.load(Load(portable, len(gpus), has_tokenizer=spec.tokenizer_json is not None))
        self._dispatcher = Dispatcher(host, engine.max_num_seqs + engine.max_queue, loaded.stats)
        # Also when the backend is dropped, and at exit.
        self._close_dispatcher = finalize(self, self._dispatcher.close)
        self.context_length = loaded.context_length
        self.vocab_size = loaded.vocab_size
        self.capabilities = loaded.capabilities
        self._grammars = GrammarCompiler.from_json(spec.tokenizer_json, self.vocab_size, is_follower=True)
        self._decoding = threading.Lock()  # Decoded images are large, so one request's at a time are on their way.
        logger.info("The model runs on %s.", loaded.description)
        for warning in loaded.warnings:
            logger.warning(warning)

    @property
    def model(self) -> Any:
        message = "vLLM's engine is in another process, so there is no llm.model: use generate, or the pt backend."
        raise UnsupportedError(message, param="model")

    async def submit(self, request: Request) -> TokenStream:
        self._dispatcher.check_room(request.config.n)  # so that a refusal costs no compiling
        grammar = await compile_constraint(self._grammars, request.constraint, request.cache_salt)
        if not request.images:
            return await self._start(request, grammar, None)
        while not self._decoding.acquire(blocking=False):  # Callers may be on different event loops.
            await asyncio.sleep(_POLL_SECONDS)
        try:
            return await self._start(request, grammar, await asyncio.to_thread(pictures_in, request))
        finally:
            self._decoding.release()

    async def _start(self, request: Request, grammar: Grammar | None, pictures: Pictures | None) -> TokenStream:
        stream, verdict = self._dispatcher.submit(request, grammar, keep_alive=self, pictures=pictures)
        try:
            if refusal := await asyncio.wrap_future(verdict):
                raise refusal
        except BaseException:
            await stream.aclose()
            raise
        return stream

    def stats(self) -> BackendStats:
        return self._dispatcher.stats()

    def close(self) -> None:
        self._close_dispatcher()
        if self._grammars:
            self._grammars.close()
