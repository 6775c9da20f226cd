"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal, cast

from pydantic import Field
from starlette.responses import Response

from openllm.llm.llm import LLM
from openllm.llm.streams import ChatStream
from openllm.server.exchange import Exchange
from openllm.server.http import sse
from openllm.server.http.body import Integer
from openllm.server.http.dialects import chat_replies as replies
from openllm.server.http.dialects.conversation import ConversationBody, JsonObject
from openllm.server.http.dialects.sampling import (
    LEAST_LOGPROB,
    Head,
    Limit,
    SamplingRequest,
    reply_head,
    token_text,
    usage_reply,
)
from openllm.server.http.dialects.translation import Effort, Verbosity, template_variables
from openllm.server.http.encoding import has_many_rows, json_response, lazily
from openllm.server.http.route import Route
from openllm.server.limits import MAX_LOGPROBS
from openllm_core.exceptions import ValidationError
from openllm_core.schemas import ChatFinishReason, ChatOutput, TextToken, ToolCall


class ChatRequest(SamplingRequest, ConversationBody):
    refused = (
        *SamplingRequest.refused,
        *ConversationBody.refused,
        ("add_special_tokens", (False,)),
        ("audio", ()),
        ("echo", (False,)),
        ("function_call", ("none",)),
        ("functions", ([],)),
        ("modalities", (["text"],)),
        ("moderation", ()),
        ("web_search_options", ()),
    )

    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    """A reply that fills the context ends sooner. -1 is no limit."""
    logprobs: bool = False
    top_logprobs: Annotated[Integer, Field(ge=0, le=MAX_LOGPROBS)] = 0
    tool_choice: Literal["none", "auto", "required"] | JsonObject | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    """Given to the chat template, as `reasoning_effort` and `enable_thinking`."""
    verbosity: Verbosity | None = None
    """Given to the chat template."""

    @property
    def limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens or self.n_predict

    def options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ValidationError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        return self.sampling_options() | {"logprobs": self.top_logprobs if self.logprobs else None}

    def conversation_options(self) -> dict[str, Any]:
        options = super().conversation_options() | self.given("tool_choice", "parallel_tool_calls")
        variables = template_variables(self.reasoning_effort, self.verbosity) | (self.chat_template_kwargs or {})
        return options | {"chat_template_kwargs": variables}


async def complete_chat(exchange: Exchange, body: ChatRequest) -> replies.ChatCompletion | Response | sse.Events:
    """Answer a conversation."""
    adapter = await exchange.use(body.model)
    conversation = await exchange.read_conversation(body.message_dicts(), body.conversation_options())
    stream = await exchange.chat(conversation, adapter, body.options(), is_limit_a_ceiling=body.limit is not None)
    head = reply_head("chatcmpl", exchange)
    if body.stream:
        chunks = _ChunkWriter(exchange.llm, body, head)
        exchange.idle_events = chunks.idle
        return chunks.tell(stream)
    choices, usage = _choices(exchange.llm, body, await stream.collect()), usage_reply(stream.usage)
    reply: replies.ChatCompletion = {**head, "object": "chat.completion", "choices": choices, "usage": usage}
    return await json_response(reply) if body.logprobs else reply


class _ChunkWriter:
    def __init__(self, llm: LLM, body: ChatRequest, head: Head) -> None:
        self._llm = llm
        self._body = body
        self._empty = cast("replies.ChatCompletionChunk", {**head, "object": "chat.completion.chunk", "choices": []})
        if body.wants_usage:
            self._empty["usage"] = None
        self._calls_begun: dict[int, set[int]] = {}
        self._has_ended: set[int] = set()

    async def tell(self, stream: ChatStream) -> sse.Events:
        async for output in stream:
            if output.index not in self._calls_begun:
                yield self._opening(output.index)
            if output.finish_reason:
                self._has_ended.add(output.index)
            delta = _delta(output, self._calls_begun[output.index])
            if delta or output.finish_reason:
                logprobs = _logprobs(self._llm, self._body, output)
                chunk = self._chunk(output.index, delta, logprobs, output.finish_reason)
                yield await sse.large_event(chunk) if has_many_rows(output.logprobs) else sse.event(chunk)
        if self._body.wants_usage:
            yield sse.event({**self._empty, "usage": usage_reply(stream.usage)})
        yield sse.DONE

    def idle(self) -> bytes:
        """An empty delta. A chunk with no choice would break the many clients that take the first."""
        if not self._calls_begun:
            return self._opening(0)
        running = self._calls_begun.keys() - self._has_ended
        return sse.event(self._chunk(min(running), {})) if running else b""

    def _opening(self, index: int) -> bytes:
        self._calls_begun[index] = set()
        return sse.event(self._chunk(index, {"role": "assistant", "content": ""}))

    def _chunk(
        self,
        index: int,
        delta: replies.Delta,
        logprobs: replies.ChatLogprobs | None = None,
        finish_reason: ChatFinishReason | None = None,
    ) -> replies.ChatCompletionChunk:
        choice: replies.ChunkChoice = {
            "index": index,
            "delta": delta,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
        }
        return {**self._empty, "choices": [choice]}


def _choices(llm: LLM, body: ChatRequest, outputs: list[ChatOutput]) -> list[replies.Choice]:
    return [
        {
            "index": output.index,
            "message": _message(output),
            "logprobs": _logprobs(llm, body, output),
            "finish_reason": output.finish_reason or "stop",
        }
        for output in outputs
    ]


def _message(output: ChatOutput) -> replies.ReplyMessage:
    content = output.text if output.text or not output.tool_calls else None
    message: replies.ReplyMessage = {"role": "assistant", "content": content, "refusal": None}
    if output.reasoning:
        message["reasoning_content"] = output.reasoning
    if output.tool_calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in output.tool_calls
        ]
    return message


def _delta(output: ChatOutput, calls_begun: set[int]) -> replies.Delta:
    delta: replies.Delta = {"content": output.text} if output.text else {}
    if output.reasoning:
        delta["reasoning_content"] = output.reasoning
    if output.tool_calls:
        delta["tool_calls"] = [_call_piece(call, calls_begun) for call in output.tool_calls]
    return delta


def _call_piece(call: ToolCall, calls_begun: set[int]) -> replies.CallPiece:
    # Clients join every string that they are sent, so the id and the name go out once.
    if call.index in calls_begun:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    calls_begun.add(call.index)
    function: replies.FunctionPiece = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _logprobs(llm: LLM, body: ChatRequest, output: ChatOutput) -> replies.ChatLogprobs | None:
    if not body.logprobs:
        return None
    return {"content": lazily(spell_logprobs(llm, body.top_logprobs, output.text_logprobs)), "refusal": None}


def spell_logprobs(llm: LLM, num_top: int, tokens: Iterable[TextToken]) -> Iterator[replies.TokenLogprob]:
    def describe(utf8: bytes, logprob: float) -> replies.TopLogprob:
        return {"token": token_text(utf8), "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(utf8)}

    for token in tokens:
        likeliest = sorted(token.logprobs.items(), key=lambda item: -item[1])[:num_top]
        top = [describe(llm.token_bytes(token_id), logprob) for token_id, logprob in likeliest]
        yield {**describe(bytes(token.utf8), token.logprobs[token.token_id]), "top_logprobs": top}


ROUTES = (
    Route(
        "/v1/chat/completions",
        complete_chat,
        body=ChatRequest,
        reply=replies.ChatCompletion,
        event=replies.ChatCompletionChunk,
        takes_images=True,
    ),
)
