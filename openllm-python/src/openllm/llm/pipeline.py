"""A request's way: settings and a prompt, to a checked request of token ids, to the backend, to text."""

import asyncio
import itertools
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs

from openllm.forks import Owner, finalize
from openllm.lanes import in_lane
from openllm.llm.adapter_names import check_adapter
from openllm.llm.prompts import check_range, encode_text, read_token_ids, refuse_huge_text
from openllm.llm.salts import salted
from openllm.llm.streams import GenerationStream, LiveStream, RevisedStream
from openllm.text.replies.choice import ChoiceText
from openllm.text.replies.detokenizer import Detokenizer
from openllm.text.response_format import read_response_format
from openllm.text.templates.chat_format import ChatPrompt
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.backend import Backend, Request
from openllm_core.configuration import LLMConfig
from openllm_core.exceptions import (
    ContextLengthError,
    OverloadedError,
    UnsupportedError,
    ValidationError,
)
from openllm_core.generation import GenerationConfig
from openllm_core.schemas import GenerationOutput

Prompt = str | Sequence[int]

_SHORT_PROMPT_LENGTH = 1024
"""Up to here, tokenizing takes about as long as handing it to a thread would."""

_RETRY_SECONDS = 0.05

_FIELDS_OF_EVERY_BACKEND = frozenset(
    ["max_new_tokens", "best_of", "stop", "skip_special_tokens", "pad_token_id", "bos_token_id", "eos_token_id"]
)
_SAMPLING_FIELDS = ("temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")


class LimitTooHighError(ContextLengthError):
    """The prompt fits, and a reply of `room` tokens would."""

    def __init__(self, message: str, *, param: str | None = None, room: int = 0) -> None:
        super().__init__(message, param=param)
        self.room = room


class Job(NamedTuple):
    prompt: str
    request: Request
    asked: GenerationConfig
    """The caller's settings. For `best_of` the request has others."""


class Pipeline:
    def __init__(
        self,
        backend: Backend,
        tokenizer: Tokenizer,
        config: LLMConfig,
        *,
        end_ids: Mapping[str | None, Sequence[int]],
        is_encoder_decoder: bool,
    ) -> None:
        """`end_ids` end the turn of each adapter, and under None that of the model itself."""
        self.backend = backend
        self.tokenizer = tokenizer
        self._adapters = [name for name in end_ids if name is not None]
        self._end_ids = {
            name: tuple(token_id for token_id in dict.fromkeys(token_ids) if token_id < backend.vocab_size)
            for name, token_ids in end_ids.items()
        }
        self._is_encoder_decoder = is_encoder_decoder
        self._family_fields = frozenset(config.own_fields)
        self._defaults = config.generation_config
        # Also runs when the last `LLM` and stream have let go, and at the interpreter's exit.
        self.close = finalize(self, backend.close)
        self._owner = Owner()

    async def open(self, prompt: Prompt, options: Mapping[str, Any]) -> GenerationStream:
        if isinstance(prompt, Sequence) and len(prompt) > _SHORT_PROMPT_LENGTH:
            return await self.submit(await in_lane(len(prompt), lambda: self.prepare(prompt, options)))
        return await self.submit(self.prepare(prompt, options))

    def prepare(self, prompt: Prompt, options: Mapping[str, Any]) -> Job:
        """Check everything that can be checked without the backend's queue."""
        self._owner.check()
        fields = {name: value for name, value in options.items() if name not in self._family_fields}
        request_id = fields.pop("request_id", None) or uuid.uuid4().hex
        adapter = self._checked_adapter(fields.pop("adapter_name", None))
        cache_salt = salted(fields.pop("cache_salt", None))
        constraint = read_response_format(fields.pop("response_format", None)).constraint
        given = GenerationConfig.checked(fields)
        self._check_token_ids(given)
        if constraint:
            self._require("constraint", param="response_format")
            given = {"stop": (), **given}  # A default stop string would cut an answer that must be whole.
        if given.get("eos_token_id", ()) in ((), self._defaults.eos_token_id):  # Clients send a whole config back.
            given["eos_token_id"] = self._end_ids[adapter]
        if fields.get("do_sample") is True and not self._defaults.temperature:
            given.setdefault("temperature", 1.0)
        asked = self._defaults.updated(**given)
        self._refuse_sampled_beams(asked)

        param = "messages" if isinstance(prompt, ChatPrompt) else "prompt"
        token_ids = self._encode(prompt, asked, param=param)
        changes = {"max_new_tokens": self._room(len(token_ids), asked, "max_new_tokens" in given, param=param)}
        token_ids = read_token_ids(token_ids, self.backend.vocab_size, param=param)
        if (asked.best_of or 0) > asked.n:
            changes |= {"n": asked.best_of or 0, "logprobs": asked.logprobs or 0}
        config = asked.updated(**changes)
        for name in sorted(config.changed_fields() - _FIELDS_OF_EVERY_BACKEND):
            self._require(name, param=name if name in asked.changed_fields() else "best_of")

        text = prompt if isinstance(prompt, str) else self.tokenizer.decode(token_ids, skip_special_tokens=False)
        request = Request(
            id=request_id,
            token_ids=token_ids,
            config=config,
            adapter=adapter,
            constraint=constraint,
            cache_salt=cache_salt,
        )
        return Job(text, request, asked)

    async def submit(self, job: Job) -> GenerationStream:
        events = await self.backend.submit(job.request)
        stream = LiveStream(events, job.request, str(job.prompt), lambda: self._new_choice(job))
        if job.request.config.n == job.asked.n:
            return stream
        return RevisedStream(stream, lambda output: _likeliest(output, job.asked))

    async def submit_when_there_is_room(self, job: Job) -> GenerationStream:
        while True:
            try:
                return await self.submit(job)
            except OverloadedError:
                await asyncio.sleep(_RETRY_SECONDS)

    def _new_choice(self, job: Job) -> ChoiceText:
        chat = job.prompt if isinstance(job.prompt, ChatPrompt) else None
        hidden_ids = self.tokenizer.special_ids if job.asked.skip_special_tokens else frozenset()
        if chat and chat.markers:
            hidden_ids = hidden_ids.difference(map(self.tokenizer.token_id, chat.markers))
        is_new_text = self._is_encoder_decoder or (chat is not None and not chat.is_unfinished)
        # A constraint has judged the first space too, so it stays.
        begins_text = is_new_text and job.request.constraint is None
        detokenizer = Detokenizer(self.tokenizer, hidden_ids=hidden_ids, begins_text=begins_text)
        return ChoiceText(detokenizer, job.asked, chat.turn_ends if chat else ())

    def _checked_adapter(self, name: str | None) -> str | None:
        if name is None:
            return None
        check_adapter(name, self._adapters)
        self._require("adapter", param="adapter_name")
        return name

    def _require(self, capability: str, *, param: str) -> None:
        if capability not in self.backend.capabilities:
            raise UnsupportedError(f"{param} is not supported with this model and backend: leave it out.", param=param)

    def _refuse_sampled_beams(self, asked: GenerationConfig) -> None:
        """Defaults pass, since most checkpoints have some, and clients send a whole config back."""
        if asked.num_beams == 1 or not asked.temperature:
            return
        for name, value in asked.changed_values().items():
            if name in _SAMPLING_FIELDS and value != getattr(self._defaults, name):
                message = f"A beam search does not sample, so {name} cannot apply: leave it out, or set num_beams to 1."
                raise UnsupportedError(message, param=name)

    def _check_token_ids(self, given: Mapping[str, Any]) -> None:
        vocab_size = self.backend.vocab_size
        for name in ("logit_bias", "suppress_tokens", "stop_token_ids", "eos_token_id"):
            check_range(given.get(name, ()), vocab_size, param=name)
        check_range(itertools.chain.from_iterable(given.get("bad_words_ids", ())), vocab_size, param="bad_words_ids")

    def _encode(self, prompt: Prompt, config: GenerationConfig, *, param: str) -> Sequence[int]:
        if isinstance(prompt, str):
            refuse_huge_text(self.tokenizer, prompt, self.backend.context_length, param=param)
            prompt = encode_text(self.tokenizer, prompt, add_special_tokens=True)
            if not prompt and config.bos_token_id is not None:
                prompt = [config.bos_token_id]
        elif not isinstance(prompt, list | tuple):
            message = f"The prompt must be a string or a list of token ids, not {type(prompt).__name__}."
            raise ValidationError(message, param=param)
        if not prompt:
            raise ValidationError("The prompt is empty: give at least one token.", param=param)
        return prompt

    def _room(self, num_prompt_tokens: int, config: GenerationConfig, is_limit_given: bool, *, param: str) -> int:
        """The most tokens to generate. A default limit shrinks to the room left; a request's own must fit."""
        context_length = self.backend.context_length
        room = context_length if self._is_encoder_decoder else context_length - num_prompt_tokens
        needed = max(config.min_new_tokens, config.max_new_tokens or 0 if is_limit_given else 0)
        start = f"The model's maximum context length is {context_length} tokens, but the prompt has {num_prompt_tokens}"
        if num_prompt_tokens > context_length or room < 1:
            raise ContextLengthError(f"{start}, which leaves no room for a reply. Shorten it.", param=param)
        if needed > room:
            message = f"{start} and {needed} more were asked for. Shorten it, or ask for {room} at most."
            raise LimitTooHighError(message, param=param, room=room)
        return min(config.max_new_tokens or room, room)


async def _likeliest(output: GenerationOutput, asked: GenerationConfig) -> GenerationOutput:
    """By the mean log-probability, as OpenAI ranks them: the sum would always pick the shortest."""
    ranked = sorted(output.outputs, key=lambda chunk: -chunk.cumulative_logprob / max(len(chunk.token_ids), 1))
    chosen = [
        attrs.evolve(chunk, index=index, logprobs=None if asked.logprobs is None else chunk.logprobs)
        for index, chunk in enumerate(ranked[: asked.n])
    ]
    return attrs.evolve(output, outputs=chosen)
