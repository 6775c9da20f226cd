"""The default backend: our own engine, on the fused, paged or plain runner."""

import asyncio
import threading
import weakref
from typing import Any

import attrs

from openllm.backends.checks import check_length, check_token_ids
from openllm.engine.adapters import read_adapter
from openllm.engine.assembly import assemble
from openllm.engine.grammar import Grammar, GrammarCompiler
from openllm.engine.job import Job, width_of
from openllm.engine.runners.choose import choose_runner
from openllm.engine.worker import Worker
from openllm_core.backend import BackendStats, Constraint, ModelSpec, Request, TokenStream
from openllm_core.exceptions import NotFoundError, UnsupportedError
from openllm_core.generation import GenerationConfig

_FIELDS = frozenset(attrs.fields_dict(GenerationConfig))
"""All of them. The few that concern text or whole choices are honoured above any backend."""


class PtBackend:
    def __init__(self, spec: ModelSpec) -> None:
        adapters = {name: read_adapter(name, path) for name, path in spec.adapters.items()}
        chosen = choose_runner(spec, adapters)
        runner = chosen.runner
        self.runner_name = chosen.name
        self.vocab_size = runner.vocab_size
        self._spec = spec
        self._model = chosen.model
        self._model_lock = threading.Lock()
        self._decoder_opening = _decoder_opening(chosen.model)
        self._is_encoder_decoder = bool(self._decoder_opening)
        self.capabilities = _FIELDS | {"adapter"} | ({"constraint"} if spec.tokenizer_json else set())
        if self._is_encoder_decoder:
            self.capabilities -= {"prompt_logprobs"}
        salts = {None: b""} | {name: adapter.fingerprint for name, adapter in adapters.items()}
        self._salts = {name: salt if runner.is_paged(name) else None for name, salt in salts.items()}
        self._grammars = spec.tokenizer_json and GrammarCompiler(spec.tokenizer_json, self.vocab_size)
        engine, self.context_length = assemble(spec, chosen, is_encoder_decoder=self._is_encoder_decoder)
        self._worker = Worker(engine, capacity=spec.engine.max_num_seqs + spec.engine.max_queue)
        # Also when the backend is dropped, and at exit, when a thread still inside a kernel could crash.
        self._close_worker = weakref.finalize(self, self._worker.close)

    @property
    def model(self) -> Any:
        """The transformers model. The fused runner has no use for one, so it is then loaded for the caller."""
        with self._model_lock:
            if self._model is None:
                from openllm.engine.runners.torch_model import load_transformers_model

                self._model = load_transformers_model(self._spec)
            return self._model

    async def submit(self, request: Request) -> TokenStream:
        self._check(request)
        self._worker.check_room(width_of(request.config))  # so that a refusal costs no compiling
        grammar = None if request.constraint is None else await self._compile(request.constraint)
        job = Job(request, salt=self._salts[request.adapter], grammar=grammar, decoder_opening=self._decoder_opening)
        return self._worker.submit(job, keep_alive=self)

    def stats(self) -> BackendStats:
        return self._worker.stats()

    def close(self) -> None:
        self._close_worker()
        self._model = None

    def _check(self, request: Request) -> None:
        if request.adapter not in self._salts:
            raise NotFoundError(f"There is no adapter named {request.adapter!r}.")
        if self._is_encoder_decoder and request.config.prompt_logprobs is not None:
            raise UnsupportedError("An encoder-decoder gives no prompt_logprobs: omit them.", param="prompt_logprobs")
        check_length(request, self.context_length, is_encoder_decoder=self._is_encoder_decoder)
        check_token_ids(request, self.vocab_size)

    async def _compile(self, constraint: Constraint) -> Grammar:
        if self._grammars is None:
            raise UnsupportedError("Structured output needs the model's tokenizer.json.", param="response_format")
        return await asyncio.to_thread(self._grammars.compile, constraint)


def _decoder_opening(model: Any) -> tuple[int, ...]:
    """The tokens before an encoder-decoder's output. Penalties and min_length count them in place of the prompt."""
    if model is None or not model.config.is_encoder_decoder:
        return ()
    settings = model.generation_config
    start = settings.decoder_start_token_id
    opening = (settings.bos_token_id if start is None else start, settings.forced_bos_token_id)
    return tuple(token_id for token_id in opening if token_id is not None)
