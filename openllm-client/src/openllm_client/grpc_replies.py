"""Replies, from protobuf messages to the plain data of the transport seam."""

from typing import Any

from grpc_health.v1.health_pb2 import HealthCheckResponse

from openllm_client.proto import messages as pb
from openllm_client.transport import TryAgain
from openllm_core.exceptions import OverloadedError

Reply = dict[str, Any]


def generation(reply: pb.GenerateResponse) -> Reply:
    return {
        "prompt": reply.prompt,
        "finished": reply.finished,
        "outputs": [_chunk(chunk) for chunk in reply.outputs],
        "prompt_token_ids": list(reply.prompt_token_ids) or None,
        "prompt_logprobs": [_logprobs(row) or None for row in reply.prompt_logprobs] or None,
        "request_id": reply.request_id,
        "num_cached_tokens": reply.num_cached_tokens,
    }


def chat(reply: pb.ChatResponse) -> Reply:
    return {"choices": [_choice(choice) for choice in reply.choices], "usage": _usage(reply)}


def prompt(reply: pb.RenderChatResponse) -> str:
    return reply.prompt


def embeddings(reply: pb.EmbedResponse) -> Reply:
    return {"embeddings": [list(vector.values) for vector in reply.embeddings], "num_tokens": reply.num_tokens}


def metadata(reply: pb.MetadataResponse) -> Reply:
    names = ("model_id", "model_name", "backend", "timeout", "supports_embeddings", "supports_images", "tag", "runner")
    return {name: getattr(reply, name) for name in names} | {"configuration": reply.configuration_json}


def health(reply: HealthCheckResponse) -> None:
    if reply.status != HealthCheckResponse.SERVING:
        raise TryAgain(OverloadedError("The server is stopping, or its engine has failed."))


def _chunk(chunk: pb.CompletionChunk) -> Reply:
    return {
        "index": chunk.index,
        "text": chunk.text,
        "token_ids": list(chunk.token_ids),
        "cumulative_logprob": chunk.cumulative_logprob,
        "logprobs": [_logprobs(row) for row in chunk.logprobs] or None,
        "finish_reason": chunk.finish_reason or None,
        "stop_reason": chunk.stop_reason or None,
    }


def _logprobs(row: pb.Logprobs) -> dict[int, float]:
    return dict(zip(row.token_ids, row.logprobs, strict=True))


def _choice(choice: pb.ChatChoice) -> Reply:
    calls = [
        {"index": call.index, "id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        for call in choice.tool_calls
    ]
    message = {"content": choice.text, "reasoning_content": choice.reasoning or None, "tool_calls": calls}
    # OpenAI's shape has one name for it in a plain reply, and another in a stream.
    return {"index": choice.index, "message": message, "delta": message, "finish_reason": choice.finish_reason or None}


def _usage(reply: pb.ChatResponse) -> Reply | None:
    if not reply.HasField("usage"):
        return None
    return {
        "prompt_tokens": reply.usage.prompt_tokens,
        "completion_tokens": reply.usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": reply.usage.cached_tokens},
    }
