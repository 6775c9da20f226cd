"""Checks a request, and queues its choices."""

import logging
from typing import Any

import attrs

from openllm.backends.ctranslate.choice import Choice
from openllm.backends.ctranslate.conversion import converted
from openllm.backends.ctranslate.lanes import Lanes
from openllm.backends.ctranslate.model import Model, choose_hardware
from openllm.backends.ctranslate.waiting_room import WaitingRoom
from openllm.engine.constraints.grammar import GrammarCompiler, compile_constraint
from openllm.engine.sampling.continuation import Continuation
from openllm.engine.stream import Mailbox, Stream
from openllm.forks import finalize
from openllm.models.config_values import asked_length
from openllm_core.backend import BackendStats, ModelSpec, Request, TokenStream
from openllm_core.exceptions import ValidationError
from openllm_core.generation import GenerationConfig

logger = logging.getLogger("openllm")

_FIELDS = frozenset(attrs.fields_dict(GenerationConfig)) - {
    "num_beams",
    "length_penalty",
    "early_stopping",
    "prompt_logprobs",
}


class CTranslateBackend:
    def __init__(self, spec: ModelSpec) -> None:
        hardware = choose_hardware(spec.engine)
        folder, facts = converted(spec.files, spec.trust_remote_code)
        asked = spec.engine.max_model_len
        self.context_length = (
            asked_length(asked, facts.context_length) if facts.is_context_fixed or not asked else asked
        )
        self.vocab_size = facts.vocab_size
        self.capabilities = _FIELDS | ({"constraint"} if spec.tokenizer_json else set())
        self._facts = facts
        self._grammars = GrammarCompiler.from_json(spec.tokenizer_json, self.vocab_size)
        self._model = Model(folder, facts, hardware)
        self._room = WaitingRoom(spec.engine.max_num_seqs, spec.engine.max_queue)
        # Also when the backend is dropped, and at exit, when a thread of the library's that calls back would abort.
        self._close_lanes = finalize(self, Lanes(self._model, self._room).close)
        logger.info("The model runs on CTranslate2, as %s on %s.", self.model.compute_type, hardware.device)

    @property
    def model(self) -> Any:
        """The `ctranslate2.Generator` or `Translator`. Its tokens are named by their ids, such as "42"."""
        return self._model.native

    async def submit(self, request: Request) -> TokenStream:
        self._check(request)
        config, room, mailbox = request.config, self._room, Mailbox()
        room.check_room(config.n)
        grammar = await compile_constraint(self._grammars, request.constraint, request.cache_salt)
        root = Continuation(config, list(self._facts.decoder_opening or request.token_ids), grammar)
        choices = [Choice(request, index, root, mailbox, self.vocab_size) for index in range(config.n)]
        room.enter(choices)

        def stop(index: int | None) -> None:
            for choice in choices if index is None else [choices[index]]:
                room.leave(choice)

        return Stream(mailbox, config.n, stop, self)

    def stats(self) -> BackendStats:
        room = self._room
        return BackendStats(num_running=len(room.running), num_waiting=len(room.waiting), healthy=not room.is_closed)

    def close(self) -> None:
        self._close_lanes()
        if self._grammars:
            self._grammars.close()

    def _check(self, request: Request) -> None:
        is_encoder_decoder = bool(self._facts.decoder_opening)
        if is_encoder_decoder and set(request.token_ids) <= set(self._facts.frame_ids):
            raise ValidationError("The prompt is empty: give at least one token of text.", param="prompt")
