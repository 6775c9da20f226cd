"""A subclass's `sanitize_parameters`, `generate` and `postprocess_generate`, wrapped around a `Pipeline`."""

import contextvars
import functools
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import attrs

from openllm.llm.batches import run_batch
from openllm.llm.blocking import in_thread
from openllm.llm.pipeline import LimitTooHighError, Pipeline, encode_text, open_chat
from openllm.llm.request import GenerationRequest, Keywords, P, Prompt, cache_scope, salted
from openllm.llm.streams import ChatStream, GenerationStream, RevisedStream, WholeStream
from openllm.text.templates.content import text_in, with_text
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.literal_text import passing_through_hook
from openllm.text.templates.messages import Message
from openllm_core.backend import Constraint
from openllm_core.exceptions import GenerationError, OverloadedError
from openllm_core.generation import GenerationConfig
from openllm_core.schemas import CompletionChunk, GenerationOutput
from openllm_core.settings import fields_of

T = TypeVar("T")

REQUEST_HOOKS = ("sanitize_parameters", "generate", "postprocess_generate")
_KEPT_KEYWORDS = ("request_id", "adapter_name", "response_format", "suffix", "other_files")
"""These hold even if `sanitize_parameters`, which need not know them, leaves them out."""
SIZE_FIELDS = ("max_new_tokens", "min_new_tokens", "n", "best_of", "num_beams", "logprobs", "prompt_logprobs")
"""How large a reply may be, which the caps on servers and batches must know before any hook runs."""

_in_hook_of: contextvars.ContextVar[tuple[int, ...]] = contextvars.ContextVar("in_hook_of", default=())


def marked_as_hook(method: Callable[..., T]) -> Callable[..., T]:
    """While it runs, its `LLM` applies no hooks, so that it can call `chat` or `generate_iterator` without looping."""

    @functools.wraps(method)
    def hook(self: object, /, *args: Any, **kwargs: Any) -> T:
        token = _in_hook_of.set((*_in_hook_of.get(), id(self)))
        try:
            return method(self, *args, **kwargs)
        finally:
            _in_hook_of.reset(token)

    return hook


def is_in_hook(llm: object) -> bool:
    return id(llm) in _in_hook_of.get()


@attrs.frozen
class HookedPipeline:
    """It answers as a `Pipeline` does. A hook is None where the subclass has none, and then needs no thread."""

    _pipeline: Pipeline
    _places: threading.Semaphore
    """Bounds the threads in hooks, as the backend's queue bounds its requests."""
    _read_first: Sequence[str]
    """The fields whose values the caller needs before the hooks run, and which a hook therefore cannot mend."""
    _sanitize_parameters: Callable[..., tuple[str, Keywords, Keywords]] | None
    _generate: Callable[..., Any] | None
    _postprocess_generate: Callable[..., str] | None

    def read(self, prompt: P, keywords: Keywords, salts: Sequence[object] = ()) -> GenerationRequest[P]:
        """Most keywords are checked only after the hooks, which may mend them, or take some of their own."""
        keywords = _tidy(keywords)
        first = {name: keywords[name] for name in ("request_id", "cache_salt", *self._read_first) if name in keywords}
        if "num_beams" in first:  # Whether it may sample is judged when all is known.
            first["temperature"] = 0
        keywords.pop("cache_salt", None)
        return attrs.evolve(self._pipeline.read(prompt, first, salts), for_hooks=keywords)

    async def generate(self, request: GenerationRequest[Prompt]) -> GenerationStream:
        return await _with_keywords(request, self._open_generation)

    async def chat(self, request: GenerationRequest[Conversation]) -> ChatStream:
        return await _with_keywords(request, self._open_chat)

    async def batch(self, requests: Sequence[GenerationRequest[Prompt]]) -> list[GenerationOutput]:
        async def finish(request: GenerationRequest[Prompt]) -> GenerationOutput:
            return await (await self.generate(request)).collect()

        return await run_batch(requests, finish, window=self.batch_places // requests[0].width)

    @property
    def batch_places(self) -> int:
        return self._pipeline.engine.max_num_seqs

    async def check_chat(self, request: GenerationRequest[Conversation]) -> Callable[[], Awaitable[ChatStream]]:
        """Nothing can be refused before the hooks have run, since they may mend it."""
        return functools.partial(self.chat, request)

    async def _open_generation(self, prompt: Prompt, keywords: Keywords) -> GenerationStream:
        for_postprocess: Keywords = {}
        if self._sanitize_parameters:
            text = self._pipeline.text_of(prompt)
            sanitized, keywords, for_postprocess = await self._sanitize(text, keywords)
            prompt = prompt if sanitized == text else sanitized  # Ids may not survive a trip through text.
        return await self._open(prompt, keywords, for_postprocess)

    async def _open_chat(self, conversation: Conversation, keywords: Keywords) -> ChatStream:
        for_postprocess: Keywords = {}
        if self._sanitize_parameters:
            messages, keywords, for_postprocess = await self._sanitize_chat(conversation.messages, keywords)
            conversation = attrs.evolve(conversation, messages=messages)
        for_plan = {name: keywords.get(name) for name in ("adapter_name", "response_format")}
        request = self._pipeline.read(conversation, for_plan)
        plan = await self._pipeline.plan(conversation, request.structure, request.adapter)
        if self._generate:  # It runs once, and gets a `response_format` only if the caller has demanded one.
            plan = plan._replace(
                constraints=plan.constraints[-1:] if None in plan.constraints else plan.constraints[:1]
            )

        def open_stream(constraint: Constraint | None) -> Awaitable[GenerationStream]:
            return self._open(plan.prompt, {**keywords, "response_format": constraint}, for_postprocess)

        with passing_through_hook(plan.prompt):
            return await open_chat(plan, open_stream, self._pipeline.tokenizer)

    async def _open(self, prompt: Prompt, keywords: Keywords, for_postprocess: Keywords) -> GenerationStream:
        if self._generate:
            return await self._open_own_generate(self._pipeline.text_of(prompt), keywords, for_postprocess)
        request: GenerationRequest[Prompt] = self._pipeline.read(prompt, keywords)
        return self._postprocessed(await self._pipeline.generate(request), for_postprocess)

    async def _sanitize(self, prompt: str, keywords: Keywords) -> tuple[str, Keywords, Keywords]:
        assert self._sanitize_parameters is not None
        kept = {name: keywords[name] for name in _KEPT_KEYWORDS if name in keywords}
        prompt, for_generate, for_postprocess = await self._call(self._sanitize_parameters, prompt, **_tidy(keywords))
        return prompt, {**kept, **for_generate}, for_postprocess

    async def _sanitize_chat(
        self, messages: Sequence[Message], keywords: Keywords
    ) -> tuple[list[Message], Keywords, Keywords]:
        """The hook sees each of the user's messages as a prompt. What it says of the last one's keywords holds."""
        sanitized, last = list(messages), None
        for position, message in enumerate(messages):
            if message["role"] == "user":
                last = await self._sanitize(text_in(message["content"]), keywords)
                sanitized[position] = {**message, "content": with_text(message["content"], last[0])}
        return sanitized, *(last or await self._sanitize("", keywords))[1:]

    async def _open_own_generate(self, prompt: str, keywords: Keywords, for_postprocess: Keywords) -> GenerationStream:
        """Wait for all of an overridden `generate`, so that its refusal too comes before any event."""
        assert self._generate is not None
        keywords, tokenizer = _tidy(keywords), self._pipeline.tokenizer
        with cache_scope(salted(keywords.pop("cache_salt", None))):
            result = await self._call(self._generate, prompt, **keywords)
        if isinstance(result, GenerationOutput):
            return self._postprocessed(WholeStream(result), for_postprocess)
        if self._postprocess_generate:
            result = await self._call(self._postprocess_generate, prompt, result, **for_postprocess)
        text = _checked_text(result, "generate must return a GenerationOutput, or what postprocess_generate makes")
        chunk = CompletionChunk(0, text, encode_text(tokenizer, text, add_special_tokens=False), finish_reason="stop")
        prompt_ids = encode_text(tokenizer, prompt, add_special_tokens=True)
        request_id = keywords.get("request_id", "")
        return WholeStream(GenerationOutput(str(prompt), True, [chunk], prompt_ids, request_id=request_id))

    def _postprocessed(self, stream: GenerationStream, keywords: Keywords) -> GenerationStream:
        postprocess = self._postprocess_generate
        if postprocess is None:
            return stream

        async def revise(output: GenerationOutput) -> GenerationOutput:
            choices = []
            for chunk in output.outputs:
                text = await self._call(postprocess, output.prompt, attrs.evolve(output, outputs=[chunk]), **keywords)
                choices.append(attrs.evolve(chunk, text=_checked_text(text, "postprocess_generate must return")))
            return attrs.evolve(output, outputs=choices)

        return RevisedStream(stream, revise)

    async def _call(self, hook: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        if not self._places.acquire(blocking=False):
            raise OverloadedError("Too many requests are waiting. Try again later, or raise max_queue.")
        try:
            return await in_thread(functools.partial(hook, *args, **kwargs))
        finally:
            self._places.release()


async def _with_keywords(request: GenerationRequest[P], open_stream: Callable[[P, Keywords], Awaitable[T]]) -> T:
    """Hooks take keywords. What none of those can say, the salt and a limit that is a ceiling, is seen to here."""
    keywords = _tidy({**request.for_hooks, "request_id": request.id})
    with cache_scope(request.cache_salt):
        if not (request.is_limit_a_ceiling and "max_new_tokens" in request.given):
            return await open_stream(request.prompt, keywords)
        try:
            return await open_stream(request.prompt, keywords | {"max_new_tokens": request.config.max_new_tokens})
        except LimitTooHighError as error:
            if error.room < request.config.min_new_tokens:
                raise
            return await open_stream(request.prompt, keywords | {"max_new_tokens": error.room})


def _tidy(keywords: Keywords) -> dict[str, Any]:
    """What is set, under the fields' own names. An alias that a hook passed on would beat the hook's own value."""
    tidy = {name: value for name, value in keywords.items() if value is not None}
    for field in fields_of(GenerationConfig).values():
        for alias in tidy.keys() & field.aliases:
            tidy[field.name] = tidy.pop(alias)
    return tidy


def _checked_text(text: object, rule: str) -> str:
    if not isinstance(text, str):
        raise GenerationError(f"{rule} a string, not {type(text).__name__}.")
    return text
