"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

from openllm.server.errors import ErrorStyle, Failure
from openllm.server.exchange import Exchange
from openllm.server.http import sse
from openllm.server.http.dialects import anthropic_replies as replies
from openllm.server.http.dialects.anthropic_blocks import signature_of
from openllm.server.http.dialects.anthropic_request import MessagesPrompt, MessagesRequest
from openllm.server.http.dialects.blocks import BlockReader, Change, ContentBlock
from openllm.server.http.dialects.translation import renaming
from openllm.server.http.route import Route

_FIELD_NAMES = {"stop": "stop_sequences", "response_format": "output_config.format"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


async def create_message(exchange: Exchange, body: MessagesRequest) -> replies.AnthropicMessage | sse.Events:
    """Answer a conversation, or continue its last message if that is the assistant's."""
    adapter = await exchange.use(body.model)
    with renaming(_FIELD_NAMES):
        messages, options = body.conversation()
        conversation = await exchange.read_conversation(messages, options | body.tool_choice.options())
        # Clients must give max_tokens and give a large one, so here it need not fit.
        reader = BlockReader(await exchange.chat(conversation, adapter, body.options(), is_limit_a_ceiling=True))
    writer = _MessageWriter(exchange, body, reader)
    if body.stream:
        exchange.idle_events = writer.idle
        return writer.events()
    await reader.read_all()
    return writer.finished()


async def count_tokens(exchange: Exchange, body: MessagesPrompt) -> replies.TokenCount:
    """How many tokens the model would read for this request."""
    messages, options = body.conversation()
    adapter = await exchange.use(body.model, None)
    tokens = await exchange.render_chat(exchange.llm.tokenize_chat, messages, adapter, options)
    return {"input_tokens": len(tokens)}


class _MessageWriter:
    def __init__(self, exchange: Exchange, body: MessagesRequest, reader: BlockReader) -> None:
        self._exchange = exchange
        self._body = body
        self._reader = reader
        self._has_reply = body.limit != 0
        self._shows_thinking = body.thinking.display == "summarized"

    def finished(self) -> replies.AnthropicMessage:
        content = [self._content(block) for block in self._reader.blocks if self._has_reply]
        return {**self._empty_message(), **self._stop(), "content": content}

    async def events(self) -> sse.Events:
        async for change in self._reader.changes():
            if events := self._tell(change):
                yield events
        yield _event("message_delta", {"delta": self._stop(), "usage": self._usage()}) + _event("message_stop", {})

    def idle(self) -> bytes:
        """An empty delta, in a block of its own if need be. Anthropic's packages hide a `ping` from timers."""
        events = b"".join(map(self._tell, self._reader.ensure_block()))
        block = self._reader.blocks[-1]
        return events + _delta(block, *_DELTAS[block.kind], "") if self._has_reply else events

    def _tell(self, change: Change) -> bytes:
        # It comes as late as it can: only the first token tells how much of the prompt was cached.
        is_first = change.step == "open" and change.block.index == 0
        start = _event("message_start", {"message": self._empty_message()}) if is_first else b""
        return start + self._block_events(change) if self._has_reply else start

    def _block_events(self, change: Change) -> bytes:
        block = change.block
        if change.step == "open":
            return _event("content_block_start", {"index": block.index, "content_block": self._content(block)})
        if change.step == "close":
            is_signed = block.kind == "reasoning"
            signature = _delta(block, "signature_delta", "signature", self._signature(block)) if is_signed else b""
            return signature + _event("content_block_stop", {"index": block.index})
        is_shown = block.kind != "reasoning" or self._shows_thinking
        return _delta(block, *_DELTAS[block.kind], change.text) if is_shown else b""

    def _content(self, block: ContentBlock) -> replies.ContentBlock:
        if block.kind == "call":
            return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": block.arguments_object()}
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        signature = "" if block.status == "in_progress" else self._signature(block)
        return {"type": "thinking", "thinking": block.text if self._shows_thinking else "", "signature": signature}

    def _signature(self, thought: ContentBlock) -> str:
        return signature_of("" if self._shows_thinking else thought.text)

    def _empty_message(self) -> replies.AnthropicMessage:
        return {
            "id": f"msg_{self._exchange.id}",
            "type": "message",
            "role": "assistant",
            "model": self._exchange.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._usage(),
        }

    def _stop(self) -> replies.Stop:
        last = self._reader.last
        reason: replies.StopReason
        if not self._has_reply:
            reason = "max_tokens"
        elif last.finish_reason == "length":
            usage = self._reader.usage
            is_full = usage.total_tokens == self._exchange.llm.context_length
            was_allowed_more = usage.completion_tokens != self._body.limit
            reason = "model_context_window_exceeded" if is_full and was_allowed_more else "max_tokens"
        elif last.stop_reason in (self._body.stop_sequences or ()):
            return {"stop_reason": "stop_sequence", "stop_sequence": last.stop_reason}
        else:
            reason = "tool_use" if last.finish_reason == "tool_calls" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self) -> replies.MessageUsage:
        usage = self._reader.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens if self._has_reply else 0,
            "output_tokens_details": {"thinking_tokens": self._reader.num_reasoning_tokens if self._has_reply else 0},
        }


def _delta(block: ContentBlock, kind: str, key: str, text: str) -> bytes:
    return _event("content_block_delta", {"index": block.index, "delta": {"type": kind, key: text}})


def _event(name: str, fields: replies.EventFields) -> bytes:
    return sse.event({"type": name, **fields}, name)


def _error_body(failure: Failure) -> replies.AnthropicErrorReply:
    kind = _ERROR_TYPES.get(failure.status, "api_error" if failure.status >= 500 else "invalid_request_error")
    # The shape has no code, so clients know this error by its first words.
    start = "prompt is too long: " if failure.code == "context_length_exceeded" else ""
    return {"type": "error", "error": {"type": kind, "message": start + failure.message}}


ERRORS = ErrorStyle(replies.AnthropicErrorReply, _error_body, "error")

ROUTES = (
    Route(
        "/v1/messages",
        create_message,
        body=MessagesRequest,
        reply=replies.AnthropicMessage,
        event=replies.MessageEvent,
        errors=ERRORS,
        takes_images=True,
    ),
    Route(
        "/v1/messages/count_tokens",
        count_tokens,
        body=MessagesPrompt,
        reply=replies.TokenCount,
        errors=ERRORS,
        takes_images=True,
    ),
)
