"""What the backends share that run on our own engine."""

from collections.abc import Mapping, Sequence

import attrs

from openllm.engine.cache.needs import blocks_for, blocks_needed, with_wholes
from openllm.engine.constraints.grammar import GrammarCompiler, compile_constraint
from openllm.engine.engine import Engine
from openllm.engine.job import Job, width_of
from openllm.engine.thread import EngineThread
from openllm.forks import finalize
from openllm.runners.step import PlacedImage
from openllm_core.backend import BackendStats, Request, TokenStream
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import NotFoundError, UnsupportedError, ValidationError
from openllm_core.generation import GenerationConfig

_FIELDS = frozenset(attrs.fields_dict(GenerationConfig))
"""All of them. The few that concern text or whole choices are honoured above any backend."""


class OwnEngineBackend:
    def __init__(
        self,
        engine: Engine,
        config: EngineConfig,
        *,
        vocab_size: int,
        context_length: int,
        salts: Mapping[str | None, bytes | None],
        grammars: GrammarCompiler | None,
        decoder_opening: tuple[int, ...] = (),
    ) -> None:
        """`salts` has the root of the hash chain for each adapter, and under None for the base model."""
        self.vocab_size = vocab_size
        self.context_length = context_length
        self.capabilities = _FIELDS | {"adapter"} | ({"constraint"} if grammars else set())
        if decoder_opening:
            self.capabilities -= {"prompt_logprobs"}
        if engine.scheduler.pool.needs.state_blocks:
            self.capabilities |= {"marks"}
        self._image_reader = engine.encodings.reader if engine.encodings else None
        if self._image_reader:
            self.capabilities |= {"images"}
        self._pool = engine.scheduler.pool
        self._salts = salts
        self._grammars = grammars
        self._decoder_opening = decoder_opening
        self._thread = EngineThread(engine, capacity=config.max_num_seqs + config.max_queue)
        # Also when the backend is dropped, and at exit, when a thread still inside a kernel could crash.
        self._close_thread = finalize(self, self._thread.close)

    async def submit(self, request: Request) -> TokenStream:
        self._check(request)
        self._thread.check_room(width_of(request.config))  # so that a refusal costs no compiling
        images = self._place_images(request) if request.images else ()
        grammar = await compile_constraint(self._grammars, request.constraint, request.cache_salt)
        is_paged = not images or (self._image_reader and self._image_reader.is_paged)
        salt = self._salts[request.adapter] if is_paged else None
        job = Job(request, salt=salt, grammar=grammar, decoder_opening=self._decoder_opening, images=images)
        return self._thread.submit(job, keep_alive=self)

    def stats(self) -> BackendStats:
        return self._thread.stats()

    def close(self) -> None:
        self._close_thread()
        if self._grammars:
            self._grammars.close()

    def _place_images(self, request: Request) -> Sequence[PlacedImage]:
        if self._image_reader is None:
            raise UnsupportedError("The model takes no images: leave them out.", param="messages")
        images, pool = self._image_reader.place(request), self._pool
        num_places = blocks_for(len(request.token_ids) + (request.config.max_new_tokens or 0))
        # The context was fitted to the cache for text, of which a table with a window holds less.
        if blocks_needed(with_wholes(pool.needs, images), num_places) > pool.num_blocks:
            message = "The KV cache is too small for this image and reply: lower max_tokens, or raise kv_cache_size."
            raise ValidationError(message, param="messages")
        return images

    def _check(self, request: Request) -> None:
        if request.adapter not in self._salts:
            raise NotFoundError(f"There is no adapter named {request.adapter!r}.")
        if self._decoder_opening and request.config.prompt_logprobs is not None:
            raise UnsupportedError("An encoder-decoder gives no prompt_logprobs: omit them.", param="prompt_logprobs")
