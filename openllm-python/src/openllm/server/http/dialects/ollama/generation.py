"""/api/chat and /api/generate."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import attrs
from starlette.responses import Response

from openllm.lanes import in_lane, size_of
from openllm.llm.images.prepared import in_lane_for
from openllm.llm.llm import traits_of
from openllm.llm.ollama import OPTION_FIELDS, special_stops
from openllm.llm.request import Prompt
from openllm.llm.streams import ChatStream, GenerationStream
from openllm.server import limits
from openllm.server.exchange import Exchange
from openllm.server.http import sse
from openllm.server.http.dialects.conversation import JsonObject
from openllm.server.http.dialects.gaps import open_gap
from openllm.server.http.dialects.ollama.messages import place_images, translate_messages, translate_tools
from openllm.server.http.dialects.ollama.replies import (
    OLLAMA_ERRORS,
    ChatReply,
    ChatWriter,
    DoneReason,
    GenerateReply,
    GenerateWriter,
)
from openllm.server.http.dialects.ollama.requests import OllamaChatRequest, OllamaGenerateRequest, ReplyRequest
from openllm.server.http.dialects.sampling import schema_format
from openllm.server.http.dialects.translation import renaming, template_variables
from openllm.server.http.route import Route
from openllm.text.infill import Surroundings
from openllm.text.templates.conversation import Conversation
from openllm.text.truncation import prompt_room, shorten_chat, shorten_tokens
from openllm_core.exceptions import UnsupportedError
from openllm_core.json_schemas import closed

_THEIR_NAMES = {"response_format": "format"} | {ours: theirs for theirs, ours in OPTION_FIELDS.items()}


class _Plan(NamedTuple):
    """What a request means for its model."""

    adapter: str | None
    options: dict[str, Any]
    window: int
    """The context's length, or `num_ctx` if that is less."""
    room: int | None
    """The tokens to which the input is to be shortened."""


async def chat(exchange: Exchange, body: OllamaChatRequest) -> ChatReply | Response | sse.Events:
    """Answer a conversation."""
    writer = ChatWriter(exchange, body)
    if not body.messages:
        return writer.nothing(await _load_or_unload(exchange, body, "messages"))
    plan = await _plan(exchange, body)
    messages = await in_lane(len(body.messages), lambda: translate_messages(body.messages))
    is_prefilled = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    conversation = await exchange.read_conversation(
        messages,
        {
            "tools": translate_tools(body.tools),
            "continue_final_message": is_prefilled,
            "chat_template_kwargs": await _thinking(exchange, body, plan.adapter),
        },
    )
    return await writer.answer(await _open_chat(exchange, plan, await _shortened(exchange, plan, conversation)))


async def generate(exchange: Exchange, body: OllamaGenerateRequest) -> GenerateReply | Response | sse.Events:
    """Answer a prompt, continue a raw one, or fill the gap before a suffix."""
    writer = GenerateWriter(exchange, body)
    if not (body.prompt or body.suffix or body.images):
        return writer.nothing(await _load_or_unload(exchange, body, "prompt"))
    if body.raw or body.suffix:
        body.check_untemplated()
    history = await in_lane(len(body.context), body.history)
    plan = await _plan(exchange, body)
    if body.raw or body.suffix:
        return await writer.answer(await _open_completion(exchange, plan, body))
    variables = await _thinking(exchange, body, plan.adapter)
    if not (history or body.images or traits_of(exchange.llm, plan.adapter).template()):
        return await writer.answer(await _open_completion(exchange, plan, body))
    content = await in_lane(len(body.prompt), lambda: place_images(body.prompt, body.images))
    messages = [*history, {"role": "user", "content": content}]
    conversation = await exchange.read_conversation(messages, {"chat_template_kwargs": variables})
    conversation = await _shortened(exchange, plan, conversation)
    writer.history = conversation.messages
    return await writer.answer(await _open_chat(exchange, plan, conversation))


async def _load_or_unload(exchange: Exchange, body: ReplyRequest, own_field: str) -> DoneReason:
    body.check_is_empty(own_field)
    if body.keep_alive == 0:
        await exchange.catalog.unload(body.model or "")
        return "unload"
    if body.asks_for_thoughts:  # `ollama run --think` expects its refusal here, before it shows its prompt.
        await _thinking(exchange, body, await body.use(exchange, "generates"))
    else:
        await body.use(exchange, None)
    return "load"


async def _plan(exchange: Exchange, body: ReplyRequest) -> _Plan:
    options = body.options.generation_options()
    options.update(n=1, logprobs=body.top_logprobs if body.logprobs else None)
    if isinstance(body.format, dict):
        with renaming(_THEIR_NAMES):
            limits.check_options({"response_format": body.format})
        options["response_format"] = schema_format(closed(body.format))  # As Ollama reads a schema.
    elif body.format:
        options["response_format"] = {"type": "json_object"}
    adapter = await body.use(exchange, "generates")
    if ends := special_stops(body.options.stop or (), traits_of(exchange.llm).tokenizer()):
        others = options.get("stop_token_ids", exchange.llm.config.generation_config.stop_token_ids)
        options["stop_token_ids"] = [*others, *ends.values()]
    window = min(size for size in (body.options.num_ctx, exchange.llm.context_length) if size > 0)
    return _Plan(adapter, options, window, prompt_room(window, body.options.limit) if body.truncate else None)


async def _thinking(exchange: Exchange, body: ReplyRequest, adapter: str | None) -> JsonObject:
    """The template's variables for `think`."""
    thinks = await in_lane(0, traits_of(exchange.llm, adapter).thinks)
    if body.asks_for_thoughts and not thinks:
        raise UnsupportedError(f"{exchange.model_name} does not support thinking: leave think out.", param="think")
    if body.think is None or body.think is True:
        return {"enable_thinking": True} if thinks else {}
    return template_variables(body.think or "none", None)


async def _shortened(exchange: Exchange, plan: _Plan, conversation: Conversation) -> Conversation:
    if (room := plan.room) is None:
        return conversation
    traits = traits_of(exchange.llm, plan.adapter)

    def count(messages: Sequence[Any]) -> int:
        return traits.count_tokens(attrs.evolve(conversation, messages=messages), plan.window)

    whole = conversation.messages
    with exchange.cache_scope():
        messages = await in_lane_for(
            conversation.pictures, size_of(whole), lambda: shorten_chat(whole, count, room, plan.window)
        )
    return attrs.evolve(conversation, messages=messages)


async def _open_chat(exchange: Exchange, plan: _Plan, conversation: Conversation) -> ChatStream:
    with renaming(_THEIR_NAMES):
        return await exchange.chat(conversation, plan.adapter, plan.options, is_limit_a_ceiling=True)


async def _open_completion(exchange: Exchange, plan: _Plan, body: OllamaGenerateRequest) -> GenerationStream:
    prompt: Prompt = body.prompt
    with renaming(_THEIR_NAMES):
        if body.suffix:
            around = Surroundings(body.suffix)
            return (await open_gap(exchange, body.prompt, around, plan.adapter, plan.options, plan.room))[0]
        if plan.room is not None:
            exchange.check_prompt(body.prompt)
            token_ids = await in_lane(len(body.prompt), lambda: exchange.llm.tokenize(body.prompt))
            if len(token_ids) >= plan.window:
                prompt = shorten_tokens(token_ids, plan.room, body.options.num_keep)
        return (await exchange.generate([prompt], plan.adapter, plan.options, is_limit_a_ceiling=True))[0]


ROUTES = (
    Route(
        "/api/chat",
        chat,
        body=OllamaChatRequest,
        reply=ChatReply,
        event=ChatReply,
        errors=OLLAMA_ERRORS,
        takes_images=True,
    ),
    Route(
        "/api/generate",
        generate,
        body=OllamaGenerateRequest,
        reply=GenerateReply,
        event=GenerateReply,
        errors=OLLAMA_ERRORS,
        takes_images=True,
    ),
)
