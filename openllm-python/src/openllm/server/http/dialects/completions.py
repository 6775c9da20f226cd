"""OpenAI's /v1/completions."""

import asyncio
import codecs
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from typing import Annotated, Any, Literal, NotRequired, cast

import attrs
from pydantic import Field
from starlette.responses import Response
from typing_extensions import TypedDict

from openllm.llm.llm import LLM
from openllm.llm.streams import GenerationStream
from openllm.server import limits
from openllm.server.exchange import Exchange
from openllm.server.http import sse
from openllm.server.http.body import Integer, Items
from openllm.server.http.dialects.sampling import (
    LEAST_LOGPROB,
    NO_LIMIT,
    CompletionUsage,
    Head,
    SamplingRequest,
    reply_head,
    token_text,
    usage_reply,
)
from openllm.server.http.encoding import has_many_rows, json_response, lazily
from openllm.server.http.route import Route
from openllm_core.backend import FinishReason, Logprobs
from openllm_core.exceptions import ValidationError
from openllm_core.schemas import CompletionChunk, GenerationOutput

DEFAULT_MAX_TOKENS = 16
"""OpenAI's, where the server has no default of its own."""


class CompletionRequest(SamplingRequest):
    refused = (*SamplingRequest.refused, ("add_special_tokens", (True,)))

    prompt: str | Items[str] | Items[int] | Items[Items[int]]
    suffix: str = ""
    """The reply fills the gap between the prompt and this."""
    max_tokens: Annotated[Integer, Field(ge=NO_LIMIT)] | None = None
    best_of: Annotated[Integer, Field(ge=0)] | None = None
    echo: bool = False
    logprobs: Annotated[Integer, Field(ge=0, le=limits.MAX_LOGPROBS)] | None = None

    @property
    def limit(self) -> int | None:
        return self.n_predict if self.max_tokens is None else self.max_tokens

    def prompts(self) -> Sequence[str | list[int]]:
        if self.prompt == []:
            raise ValidationError("prompt is an empty list.", param="prompt")
        is_one = isinstance(self.prompt, str) or isinstance(self.prompt[0], int)
        return cast("Sequence[str | list[int]]", [self.prompt] if is_one else self.prompt)

    def options(self, llm: LLM) -> dict[str, Any]:
        options = self.sampling_options()
        options["best_of"] = self.best_of if (self.best_of or 0) > 1 else None
        options["prompt_logprobs"] = self.logprobs if self.echo else None
        if self.suffix and self.echo:
            raise ValidationError("suffix and echo exclude each other: set one.", param="suffix")
        options["suffix"] = self.suffix or None
        if self.max_tokens == 0:
            options["max_tokens"] = 1  # The prompt is scored by the step that makes one token, which is dropped.
        elif not (self.limit or options.get("max_new_tokens") or llm.config.generation_config.max_new_tokens):
            options["max_tokens"] = max(DEFAULT_MAX_TOKENS, self.min_tokens or 0)
        return options


class TextLogprobs(TypedDict):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(TypedDict):
    index: int
    text: str
    logprobs: TextLogprobs | None
    finish_reason: FinishReason | None


class Completion(Head):
    object: Literal["text_completion"]
    choices: list[TextChoice]
    usage: NotRequired[CompletionUsage]


async def complete(exchange: Exchange, body: CompletionRequest) -> Completion | Response | sse.Events:
    """Continue one prompt or several, given as text or as token ids."""
    adapter = await exchange.use(body.model)
    options = body.options(exchange.llm)
    exchange.check_prompt(body.suffix)
    streams = await exchange.generate(body.prompts(), adapter, options, is_limit_a_ceiling=body.limit == NO_LIMIT)
    writers = [_ChoiceWriter(exchange.llm, body, number * exchange.num_choices) for number in range(len(streams))]
    reply = cast("Completion", {**reply_head("cmpl", exchange), "object": "text_completion", "choices": []})
    if body.stream:
        return _events(exchange, body, reply, streams, writers)
    outputs = await asyncio.gather(*(stream.collect() for stream in streams))
    for writer, output in zip(writers, outputs, strict=True):
        reply["choices"] += [writer.write(output, chunk) for chunk in output.outputs]
    reply["usage"] = _usage(exchange, body)
    return await json_response(reply) if body.echo or body.logprobs is not None else reply


async def _events(
    exchange: Exchange,
    body: CompletionRequest,
    chunk: Completion,
    streams: Sequence[GenerationStream],
    writers: Sequence["_ChoiceWriter"],
) -> sse.Events:
    async with aclosing(_interleave(streams)) as deltas:
        async for number, delta in deltas:
            for output in delta.outputs:
                is_large = has_many_rows(output.logprobs) or writers[number].echoes(output)
                choice = writers[number].write(delta, output)
                if choice["text"] or choice["logprobs"] or choice["finish_reason"]:
                    chunk["choices"] = [choice]
                    yield await sse.large_event(chunk) if is_large else sse.event(chunk)
    if body.wants_usage:
        yield sse.event({**chunk, "choices": [], "usage": _usage(exchange, body)})
    yield sse.DONE


async def _interleave(streams: Sequence[GenerationStream]) -> AsyncGenerator[tuple[int, GenerationOutput], None]:
    """Yield each item as it comes, with its stream's number. The first error ends all."""
    if len(streams) == 1:  # The usual case needs no task and no queue.
        async for item in streams[0]:
            yield 0, item
        return
    ready: asyncio.Queue[tuple[int, GenerationOutput] | Exception | None] = asyncio.Queue(len(streams))

    async def pump(number: int) -> None:
        try:
            async for item in streams[number]:
                await ready.put((number, item))
        except Exception as error:
            await ready.put(error)
        await ready.put(None)

    pumps = [asyncio.create_task(pump(number)) for number in range(len(streams))]
    try:
        for _ in streams:
            while (entry := await ready.get()) is not None:
                if isinstance(entry, Exception):
                    raise entry
                yield entry
    finally:
        for task in pumps:
            task.cancel()
        await asyncio.wait(pumps)


def _usage(exchange: Exchange, body: CompletionRequest) -> CompletionUsage:
    return usage_reply(attrs.evolve(exchange.usage, completion_tokens=0) if body.max_tokens == 0 else exchange.usage)


class _ChoiceWriter:
    """Writes the choices of one prompt, whole or delta by delta."""

    def __init__(self, llm: LLM, body: CompletionRequest, first_index: int) -> None:
        self._llm = llm
        self._body = body
        self._first_index = first_index
        self._first: GenerationOutput | None = None
        self._prompt_text = ""
        self._spellers: dict[int, LogprobSpeller] = {}

    def echoes(self, chunk: CompletionChunk) -> bool:
        return self._body.echo and chunk.index not in self._spellers

    def write(self, output: GenerationOutput, chunk: CompletionChunk) -> TextChoice:
        first = self._first = self._first or output
        if self._body.max_tokens == 0:
            chunk = CompletionChunk(chunk.index, "", [], finish_reason="length")
        text, token_ids = chunk.text, chunk.token_ids
        rows: Sequence[Logprobs | None] = chunk.logprobs or ()
        if chunk.index not in self._spellers:
            self._spellers[chunk.index] = LogprobSpeller(self._llm, 0 if self._body.echo else len(first.prompt))
            if self._body.echo:
                prompt_ids = first.prompt_token_ids or []
                self._prompt_text = self._prompt_text or first.prompt or self._llm.detokenize(prompt_ids)
                text = self._prompt_text + text
                if self._body.logprobs is not None:
                    token_ids = prompt_ids + token_ids
                    rows = [*(first.prompt_logprobs or [None] * len(prompt_ids)), *rows]
        return {
            "index": self._first_index + chunk.index,
            "text": text,
            "logprobs": None if self._body.logprobs is None else self._spellers[chunk.index].spell(token_ids, rows),
            "finish_reason": chunk.finish_reason,
        }


class LogprobSpeller:
    """Writes one choice's logprobs by token text. Offsets count characters from the start of the prompt."""

    def __init__(self, llm: LLM, offset: int) -> None:
        self._llm = llm
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def spell(self, token_ids: Sequence[int], rows: Sequence[Logprobs | None]) -> TextLogprobs:
        """The result must be encoded before the next call, as its offsets follow on."""
        token_ids, rows = token_ids[: len(rows)], rows[: len(token_ids)]
        return {
            "tokens": lazily(token_text(self._llm.token_bytes(token_id)) for token_id in token_ids),
            "token_logprobs": lazily(
                None if row is None else max(row[token_id], LEAST_LOGPROB)
                for token_id, row in zip(token_ids, rows, strict=True)
            ),
            "top_logprobs": lazily(None if row is None else self._by_text(row) for row in rows),
            "text_offset": lazily(self._offsets(token_ids)),
        }

    def _offsets(self, token_ids: Sequence[int]) -> Iterator[int]:
        for token_id in token_ids:
            yield self._offset
            self._offset += len(self._decoder.decode(self._llm.token_bytes(token_id)))

    def _by_text(self, row: Logprobs) -> dict[str, float]:
        by_text: dict[str, float] = {}
        for token_id, logprob in sorted(row.items(), key=lambda item: -item[1]):
            by_text.setdefault(token_text(self._llm.token_bytes(token_id)), max(logprob, LEAST_LOGPROB))
        return by_text


ROUTES = (Route("/v1/completions", complete, body=CompletionRequest, reply=Completion, event=Completion),)
