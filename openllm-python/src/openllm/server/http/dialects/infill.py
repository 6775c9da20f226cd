"""llama-server's /infill, which editors' plug-ins call for the code that belongs at the cursor."""

import re
import time
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Annotated, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from openllm.llm.streams import GenerationStream
from openllm.server import limits
from openllm.server.exchange import Exchange
from openllm.server.http import sse
from openllm.server.http.body import Body, Integer, Items
from openllm.server.http.dialects.gaps import open_gap
from openllm.server.http.dialects.sampling import NO_LIMIT
from openllm.server.http.dialects.translation import OneReplyRequest, renaming
from openllm.server.http.route import Route
from openllm.text.infill import Surroundings
from openllm.text.truncation import prompt_room
from openllm_core.schemas import CompletionChunk

_INFILL_MIN_P = 0.2
"""Stands for llama.cpp's `infill` sampler, which keeps only very likely tokens."""
_MAX_FIELDS = 64

StopType = Literal["eos", "limit", "word"]


class Snippet(Body):
    text: str
    filename: str = "snippet"


class InfillRequest(OneReplyRequest):
    refused = (
        *OneReplyRequest.refused,
        *((name, (0,)) for name in ("dry_multiplier", "dynatemp_range", "mirostat", "n_probs", "xtc_probability")),
        ("logprobs", (0,)),
        ("lora", ([],)),
        ("min_keep", (0, 1)),
        ("n_cmpl", (1,)),
        ("top_n_sigma", (-1, 0)),
    )

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[Items[Snippet], Field(max_length=limits.MAX_MESSAGES)] = Field(default_factory=list)
    """Parts of other files."""
    prompt: str = ""
    """The current line up to the cursor. It follows `input_prefix`."""
    n_predict: Annotated[Integer, Field(ge=NO_LIMIT)] | None = None
    """With 0, the prompt is only read into the prefix cache."""
    n_indent: Annotated[Integer, Field(ge=0, le=limits.MAX_STOP_CHARS)] = 0
    """The reply ends at a line that is indented by fewer characters."""
    t_max_predict_ms: Integer = 0
    """Once it has been writing for this long, the reply ends with its line."""
    samplers: Items[str] | str = Field(default_factory=list)
    return_tokens: bool = False
    response_fields: Annotated[Items[str], Field(max_length=_MAX_FIELDS)] = Field(default_factory=list)
    """Only these, such as `content` or `timings/prompt_n`."""
    truncate: bool = False
    """Shorten an input that is too long, where otherwise it is refused."""

    def options(self) -> dict[str, Any]:
        options = self.one_reply_options(None)
        if self.n_predict == 0:
            options["max_tokens"] = 1
        return {"min_p": _INFILL_MIN_P} | options if "infill" in self.samplers else options


class Timings(TypedDict):
    cache_n: int
    prompt_n: int
    prompt_ms: float
    prompt_per_token_ms: float
    prompt_per_second: float
    predicted_n: int
    predicted_ms: float
    predicted_per_token_ms: float
    predicted_per_second: float


class Infill(TypedDict, total=False):
    """Until its last event, a stream has only the first four."""

    index: int
    content: str
    tokens: list[int]
    stop: bool
    model: str
    stop_type: StopType
    stopping_word: str
    has_new_line: bool
    truncated: bool
    tokens_evaluated: int
    tokens_predicted: int
    tokens_cached: int
    timings: Timings


async def infill(exchange: Exchange, body: InfillRequest) -> Mapping[str, object] | sse.Events:
    """Write what belongs between a prefix and a suffix."""
    adapter = await exchange.use(body.model)
    around = Surroundings(body.input_suffix, tuple((each.filename, each.text) for each in body.input_extra))
    options, limit = body.options(), None if body.n_predict == NO_LIMIT else body.n_predict
    room = prompt_room(exchange.llm.context_length, limit) if body.truncate else None
    with renaming({"suffix": "input_suffix"}):
        stream, is_cut = await open_gap(exchange, body.input_prefix + body.prompt, around, adapter, options, room)
    head: Infill = {"model": exchange.model_name, "truncated": is_cut}
    reply = _Reply(body, stream, head)
    if body.stream:
        return reply.events()
    token_ids = [token_id async for chunk in reply.chunks() for token_id in chunk.token_ids]
    return reply.last(reply.text, token_ids if body.return_tokens else [])


class _Reply:
    def __init__(self, body: InfillRequest, stream: GenerationStream, head: Infill) -> None:
        self.text = ""
        self._body = body
        self._stream = stream
        self._head = head
        self._start = time.monotonic()
        self._shallow_line = re.compile(rf"\n[ \t]{{0,{body.n_indent - 1}}}(?=[^ \t])") if body.n_indent else None
        self._stop_type: StopType = "limit"
        self._stopping_word = ""

    async def events(self) -> sse.Events:
        async with aclosing(self.chunks()) as chunks:
            async for chunk in chunks:
                yield sse.event({"index": 0, "content": chunk.text, "tokens": chunk.token_ids, "stop": False})
        yield sse.event(self.last("", []))

    async def chunks(self) -> AsyncGenerator[CompletionChunk, None]:
        async with aclosing(self._stream):
            async for delta in self._stream:
                if self._body.n_predict == 0:
                    return
                [chunk] = delta.outputs
                end = self._early_end(chunk.text)
                chunk.text = chunk.text[:end]
                self.text += chunk.text
                yield chunk
                if end is not None:
                    return
                if chunk.finish_reason == "stop":
                    self._stopping_word = chunk.stop_reason or ""
                    self._stop_type = "word" if chunk.stop_reason else "eos"

    def last(self, content: str, token_ids: list[int]) -> Mapping[str, object]:
        timings = self._timings()
        reply: Infill = {"index": 0, "content": content, "tokens": token_ids, "stop": True, **self._head}
        reply |= {"stop_type": self._stop_type, "stopping_word": self._stopping_word, "has_new_line": "\n" in self.text}
        reply |= {"tokens_evaluated": self._stream.usage.prompt_tokens, "tokens_predicted": timings["predicted_n"]}
        reply |= {"tokens_cached": timings["cache_n"], "timings": timings}
        if not self._body.response_fields:
            return reply
        by_path = {**reply, **{f"timings/{name}": value for name, value in timings.items()}}
        return {path: by_path[path] for path in self._body.response_fields if path in by_path}

    def _early_end(self, new: str) -> int | None:
        """Where in the new text the indentation or the clock ends the reply."""
        recent = self.text[-self._body.n_indent :] if self._shallow_line else ""
        if self._shallow_line and (found := self._shallow_line.search(recent + new)):
            return found.end() - len(recent)
        is_late = 0 < self._body.t_max_predict_ms < self._milliseconds()[1]
        return new.rindex("\n") + 1 if is_late and "\n" in new else None

    def _milliseconds(self) -> tuple[float, float]:
        """Until the first token, and since."""
        now = time.monotonic()
        first = self._stream.first_token_time or now
        return max(1e-3, 1000 * (first - self._start)), max(1e-3, 1000 * (now - first))

    def _timings(self) -> Timings:
        usage, (prompt_ms, predicted_ms) = self._stream.usage, self._milliseconds()
        prompt_n = usage.prompt_tokens - usage.cached_tokens
        predicted_n = 0 if self._body.n_predict == 0 else usage.completion_tokens
        return {
            "cache_n": usage.cached_tokens,
            "prompt_n": prompt_n,
            "prompt_ms": prompt_ms,
            "prompt_per_token_ms": prompt_ms / max(1, prompt_n),
            "prompt_per_second": 1000 * prompt_n / prompt_ms,
            "predicted_n": predicted_n,
            "predicted_ms": predicted_ms,
            "predicted_per_token_ms": predicted_ms / max(1, predicted_n),
            "predicted_per_second": 1000 * predicted_n / predicted_ms,
        }


ROUTES = (Route("/infill", infill, body=InfillRequest, reply=Infill, event=Infill),)
