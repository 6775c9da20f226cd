"""Replies, from core's schemas to protobuf messages. Large ones are built off the event loop."""

import asyncio
from collections.abc import Iterable, Sequence

from openllm.server.http.encoding import has_many_logprobs, has_many_rows
from openllm_client.proto import messages as pb
from openllm_core.backend import Logprobs
from openllm_core.schemas import ChatOutput, CompletionChunk, EmbeddingsOutput, GenerationOutput, ToolCall

CallsBegun = set[tuple[int, int]]
"""The choice and the index of each tool call that a stream has named."""


async def generation(output: GenerationOutput, *, with_prompt: bool = True) -> pb.GenerateResponse:
    if has_many_logprobs(output):
        return await asyncio.to_thread(_generation, output, with_prompt)
    return _generation(output, with_prompt)


async def chat(request_id: str, outputs: Sequence[ChatOutput], calls_begun: CallsBegun) -> pb.ChatResponse:
    if any(has_many_rows(output.logprobs) for output in outputs):
        return await asyncio.to_thread(_chat, request_id, outputs, calls_begun)
    return _chat(request_id, outputs, calls_begun)


def embeddings(output: EmbeddingsOutput) -> pb.EmbedResponse:
    vectors = [pb.Embedding(values=vector) for vector in output.embeddings]
    return pb.EmbedResponse(embeddings=vectors, num_tokens=output.num_tokens)


def _generation(output: GenerationOutput, with_prompt: bool) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        request_id=output.request_id,
        outputs=map(_chunk, output.outputs),
        finished=output.finished,
        prompt=output.prompt if with_prompt else None,
        prompt_token_ids=output.prompt_token_ids,
        prompt_logprobs=_logprobs(output.prompt_logprobs),
        num_cached_tokens=output.num_cached_tokens,
    )


def _chat(request_id: str, outputs: Sequence[ChatOutput], calls_begun: CallsBegun) -> pb.ChatResponse:
    usage = outputs[-1].usage
    return pb.ChatResponse(
        request_id=request_id,
        choices=[_choice(output, calls_begun) for output in outputs],
        usage=None if usage is None else usage.model_dump(),
    )


def _chunk(chunk: CompletionChunk) -> pb.CompletionChunk:
    return pb.CompletionChunk(
        index=chunk.index,
        text=chunk.text,
        token_ids=chunk.token_ids,
        cumulative_logprob=chunk.cumulative_logprob,
        logprobs=_logprobs(chunk.logprobs),
        finish_reason=chunk.finish_reason,
        stop_reason=chunk.stop_reason,
    )


def _choice(output: ChatOutput, calls_begun: CallsBegun) -> pb.ChatChoice:
    return pb.ChatChoice(
        index=output.index,
        text=output.text,
        reasoning=output.reasoning,
        tool_calls=[_call_piece(output.index, call, calls_begun) for call in output.tool_calls],
        token_ids=output.token_ids,
        logprobs=_logprobs(output.logprobs),
        finish_reason=output.finish_reason,
        stop_reason=output.stop_reason,
    )


def _call_piece(choice: int, call: ToolCall, calls_begun: CallsBegun) -> pb.ToolCall:
    if (choice, call.index) in calls_begun:
        return pb.ToolCall(index=call.index, arguments=call.arguments)
    calls_begun.add((choice, call.index))
    return pb.ToolCall(index=call.index, id=call.id, name=call.name, arguments=call.arguments)


def _logprobs(rows: Iterable[Logprobs | None] | None) -> list[pb.Logprobs]:
    return [pb.Logprobs(token_ids=row.keys(), logprobs=row.values()) if row else pb.Logprobs() for row in rows or ()]
