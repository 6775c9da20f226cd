"""A reply as a response of /v1/responses, with its output items."""

import time
from collections.abc import Sequence

from openllm.server.exchange import Exchange
from openllm.server.http.dialects import responses_replies as replies
from openllm.server.http.dialects.blocks import BlockReader, ContentBlock
from openllm.server.http.dialects.chat import spell_logprobs
from openllm.server.http.dialects.chat_replies import TokenLogprob
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.responses_request import ResponseRequest
from openllm.server.http.dialects.responses_tools import Offer, custom_input
from openllm.server.http.dialects.sampling import NO_LIMIT
from openllm.server.http.encoding import lazily
from openllm_core.schemas import TextToken

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}


class ResponseWriter:
    """Writes the response and its parts, as far as the reader has got."""

    def __init__(self, exchange: Exchange, body: ResponseRequest, reader: BlockReader, offers: Sequence[Offer]) -> None:
        self._exchange = exchange
        self._reader = reader
        self._num_top = body.top_logprobs
        self._offers = {offer.function_name: offer for offer in offers}
        self.begun = _empty_response(exchange, body)

    @property
    def has_logprobs(self) -> bool:
        return any(block.logprobs for block in self._reader.blocks)

    def forget_logprobs(self) -> None:
        for block in self._reader.blocks:
            block.logprobs.clear()

    def spell(self, tokens: Sequence[TextToken]) -> list[TokenLogprob]:
        return lazily(spell_logprobs(self._exchange.llm, self._num_top, tokens)) if tokens else []

    def text(self, block: ContentBlock) -> replies.OutputText:
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": self.spell(block.logprobs)}

    def so_far(self) -> replies.Response:
        usage = self._reader.usage
        return {
            **self.begun,
            "output": [self.item(block) for block in self._reader.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reader.num_reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }

    def finished(self) -> replies.Response:
        if self._reader.last.finish_reason == "length":
            return {**self.so_far(), "status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return {**self.so_far(), "status": "completed", "completed_at": int(time.time())}

    def kind(self, block: ContentBlock) -> str:
        """For a call, that of its tool."""
        return self.offer(block).kind if block.kind == "call" else block.kind

    def item_id(self, block: ContentBlock) -> str:
        return f"{_ID_PREFIXES[self.kind(block)]}_{self._exchange.id}{block.index}"

    def item(self, block: ContentBlock) -> replies.OutputItem:
        head: replies.ItemHead = {"id": self.item_id(block), "status": block.status}
        if block.kind == "call":
            return self._call_item(block, head)
        # An item opens with no part: an event of its own adds that.
        is_new = block.status == "in_progress" and not block.pieces
        if block.kind == "reasoning":
            return {**head, "type": "reasoning", "summary": [], "content": [] if is_new else [thought_part(block)]}
        return {**head, "type": "message", "role": "assistant", "content": [] if is_new else [self.text(block)]}

    def _call_item(self, block: ContentBlock, head: replies.ItemHead) -> replies.OutputItem:
        offer = self.offer(block)
        if offer.kind == "tool_search":
            return {
                **head,
                "type": "tool_search_call",
                "call_id": block.call_id,
                "execution": "client",
                "arguments": block.arguments_object(),
            }
        call = replies.CallHead(id=head["id"], status=head["status"], call_id=block.call_id, name=offer.name)
        if offer.namespace:
            call["namespace"] = offer.namespace
        if offer.kind == "custom":
            return {**call, "type": "custom_tool_call", "input": custom_input(block.text)}
        return {**call, "type": "function_call", "arguments": block.text}

    def offer(self, call: ContentBlock) -> Offer:
        return self._offers.get(call.name) or Offer("function", call.name)


def thought_part(block: ContentBlock) -> replies.ReasoningText:
    return {"type": "reasoning_text", "text": block.text}


def _empty_response(exchange: Exchange, body: ResponseRequest) -> replies.Response:
    defaults = exchange.llm.config.generation_config
    limit = body.limit or defaults.max_new_tokens
    asked: JsonObject = body.model_dump(include={"tools", "tool_choice", "text"}, by_alias=True, exclude_none=True)
    return {
        "id": f"resp_{exchange.id}",
        "object": "response",
        "created_at": int(time.time()),
        "completed_at": None,
        "model": exchange.model_name,
        "status": "in_progress",
        "error": None,
        "incomplete_details": None,
        "output": [],
        "instructions": body.instructions,
        "max_output_tokens": None if limit == NO_LIMIT else limit,
        "temperature": defaults.temperature if body.temperature is None else body.temperature,
        "top_p": defaults.top_p if body.top_p is None else body.top_p,
        "top_logprobs": body.top_logprobs,
        "tools": [
            {"parameters": None, "strict": None, **told} if tool.type == "function" else told
            for tool, told in zip(body.tools, asked["tools"], strict=True)
            if any(tool.offers())
        ],
        "tool_choice": asked["tool_choice"],
        "parallel_tool_calls": body.parallel_tool_calls,
        "text": {"format": {"type": "text"}, **asked["text"]},
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "metadata": body.metadata,
        "truncation": "disabled",
        "previous_response_id": body.previous_response_id,
        "store": body.store,
    }
