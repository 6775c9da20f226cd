"""Running a subclass's `sanitize_parameters`, `generate` and `postprocess_generate` around a stream."""

import contextvars
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import attrs

from openllm.llm.blocking import in_thread
from openllm.llm.prompts import encode_text
from openllm.llm.salts import cache_scope
from openllm.llm.streams import GenerationStream, RevisedStream, WholeStream
from openllm.text.templates.messages import Message
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.exceptions import GenerationError, OverloadedError
from openllm_core.generation import GenerationConfig
from openllm_core.schemas import CompletionChunk, GenerationOutput
from openllm_core.settings import fields_of

T = TypeVar("T")
Keywords = Mapping[str, Any]

REQUEST_HOOKS = ("sanitize_parameters", "generate", "postprocess_generate")
_KEPT_KEYWORDS = ("request_id", "adapter_name", "response_format", "cache_salt")
"""These hold even if `sanitize_parameters`, which need not know them, leaves them out."""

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


class RequestHooks(NamedTuple):
    """A subclass's overrides. None stands for ours, which changes nothing and needs no thread."""

    sanitize_parameters: Callable[..., tuple[str, Keywords, Keywords]] | None
    generate: Callable[..., Any] | None
    postprocess_generate: Callable[..., str] | None
    places: threading.Semaphore
    """Bounds the threads in hooks, as the backend's queue bounds its requests."""

    async def sanitize(self, prompt: str, keywords: Keywords) -> tuple[str, Keywords, Keywords]:
        if self.sanitize_parameters is None:
            return prompt, keywords, {}
        kept = {name: keywords[name] for name in _KEPT_KEYWORDS if name in keywords}
        prompt, for_generate, for_postprocess = await self._call(self.sanitize_parameters, prompt, **_tidy(keywords))
        return prompt, {**kept, **for_generate}, for_postprocess

    async def sanitize_chat(
        self, messages: Sequence[Message], keywords: Keywords
    ) -> tuple[list[Message], Keywords, Keywords]:
        """The hook sees each of the user's messages as a prompt. What it says of the last one's keywords holds."""
        sanitized, last = list(messages), None
        for position, message in enumerate(messages):
            if message["role"] == "user":
                last = await self.sanitize(message["content"], keywords)
                sanitized[position] = {**message, "content": last[0]}
        return sanitized, *(last or await self.sanitize("", keywords))[1:]

    async def open_own_generate(
        self, prompt: str, keywords: Keywords, for_postprocess: Keywords, tokenizer: Tokenizer
    ) -> GenerationStream:
        """Wait for all of an overridden `generate`, so that its refusal too comes before any event."""
        assert self.generate is not None
        keywords = dict(keywords)
        with cache_scope(keywords.pop("cache_salt", None)):
            result = await self._call(self.generate, prompt, **_tidy(keywords))
        if isinstance(result, GenerationOutput):
            return self.postprocessed(WholeStream(result), for_postprocess)
        if self.postprocess_generate:
            result = await self._call(self.postprocess_generate, prompt, result, **for_postprocess)
        text = _checked_text(result, "generate must return a GenerationOutput, or what postprocess_generate makes")
        chunk = CompletionChunk(0, text, encode_text(tokenizer, text, add_special_tokens=False), finish_reason="stop")
        prompt_ids = encode_text(tokenizer, prompt, add_special_tokens=True)
        request_id = keywords.get("request_id", "")
        return WholeStream(GenerationOutput(str(prompt), True, [chunk], prompt_ids, request_id=request_id))

    def postprocessed(self, stream: GenerationStream, keywords: Keywords) -> GenerationStream:
        postprocess = self.postprocess_generate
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
        if not self.places.acquire(blocking=False):
            raise OverloadedError("Too many requests are waiting. Try again later, or raise max_queue.")
        try:
            return await in_thread(functools.partial(hook, *args, **kwargs))
        finally:
            self.places.release()


def _tidy(keywords: Keywords) -> Keywords:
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
