"""The service's methods. Like the HTTP dialects, they only translate: an `Exchange` does the work, within the caps."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from typing import Any

from google.protobuf.message import Message

from openllm.llm.streams import ChatStream, GenerationStream
from openllm.server import limits, metrics
from openllm.server.exchange import Exchange
from openllm.server.grpc import replies
from openllm.server.grpc.requests import read_conversation, read_fields, read_json
from openllm.server.http.dialects.native import generation_options
from openllm_client.proto import messages as pb
from openllm_core.exceptions import ValidationError

Deltas = AsyncGenerator[Message, None]


async def generate(exchange: Exchange, request: pb.GenerateRequest) -> Message:
    return await replies.generation(await (await _open_generation(exchange, request)).collect())


async def generate_stream(exchange: Exchange, request: pb.GenerateRequest) -> Deltas:
    return _generation_deltas(await _open_generation(exchange, request))


async def chat(exchange: Exchange, request: pb.ChatRequest) -> Message:
    return await replies.chat(exchange.id, await (await _open_chat(exchange, request)).collect(), set())


async def chat_stream(exchange: Exchange, request: pb.ChatRequest) -> Deltas:
    return _chat_deltas(exchange.id, await _open_chat(exchange, request))


async def render_chat(exchange: Exchange, request: pb.Conversation) -> Message:
    conversation = read_conversation(request)
    messages, options = conversation.message_dicts(), conversation.conversation_options()
    prompt = await exchange.render_chat(exchange.llm.render_chat, messages, request.adapter_name or None, options)
    return pb.RenderChatResponse(prompt=prompt)


async def embed(exchange: Exchange, request: pb.EmbedRequest) -> Message:
    limits.check_cap("texts", len(request.texts), limits.MAX_INPUTS, " items")
    options = read_fields(request)
    if "texts" not in options:
        raise ValidationError("There is nothing to embed: give one text or more.", param="texts")
    output = await exchange.embed(options.pop("texts"), **options)
    return await asyncio.to_thread(replies.embeddings, output)


async def rerank(exchange: Exchange, request: pb.RerankRequest) -> Message:
    output = await exchange.rerank(request.query, list(request.documents), truncate=request.truncate)
    return pb.RerankResponse(results=[result.model_dump() for result in output.results], num_tokens=output.num_tokens)


async def metadata(exchange: Exchange, request: pb.MetadataRequest) -> Message:
    fields = exchange.served.metadata().model_dump()
    fields["configuration_json"] = fields.pop("configuration")
    return pb.MetadataResponse(**fields, adapters=exchange.served.adapters)


async def scrape(exchange: Exchange, request: pb.MetricsRequest) -> Message:
    exchange.catalog.sample()
    return pb.MetricsResponse(text=(await asyncio.to_thread(metrics.render)).decode())


async def _open_generation(exchange: Exchange, request: pb.GenerateRequest) -> GenerationStream:
    options = generation_options(exchange, read_fields(request.config))
    [stream] = await exchange.generate([request.prompt], request.adapter_name or None, options)
    return stream


async def _open_chat(exchange: Exchange, request: pb.ChatRequest) -> ChatStream:
    body = read_conversation(request.conversation)
    options = body.conversation_options()
    if request.tool_choice:
        options["tool_choice"] = request.tool_choice
    if request.tool_choice_json:
        options["tool_choice"] = read_json("tool_choice_json", request.tool_choice_json)
    if request.HasField("parallel_tool_calls"):
        options["parallel_tool_calls"] = request.parallel_tool_calls
    adapter = request.adapter_name or request.conversation.adapter_name or None
    conversation = await exchange.read_conversation(body.message_dicts(), options)
    return await exchange.chat(conversation, adapter, generation_options(exchange, read_fields(request.config)))


async def _generation_deltas(stream: GenerationStream) -> Deltas:
    is_first = True
    async for delta in stream:
        yield await replies.generation(delta, with_prompt=is_first)
        is_first = False


async def _chat_deltas(request_id: str, stream: ChatStream) -> Deltas:
    calls_begun: replies.CallsBegun = set()
    async for delta in stream:
        yield await replies.chat(request_id, [delta], calls_begun)


METHODS: Mapping[str, Callable[[Exchange, Any], Awaitable[Message | Deltas]]] = {
    "Generate": generate,
    "GenerateStream": generate_stream,
    "Chat": chat,
    "ChatStream": chat_stream,
    "RenderChat": render_chat,
    "Embed": embed,
    "Rerank": rerank,
    "Metadata": metadata,
    "Metrics": scrape,
}
