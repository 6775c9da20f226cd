"""The cap on what one request makes. Choices, length and logprobs multiply, so their own caps do not bound it."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from openllm.llm.chat_stream import ChatStream
from openllm.llm.llm import LLM
from openllm.llm.pipeline import LimitTooHighError
from openllm.llm.streams import GenerationStream
from openllm.server.limits import MAX_REPLY_ENTRIES
from openllm_core.exceptions import ValidationError
from openllm_core.generation import GenerationConfig

S = TypeVar("S", GenerationStream, ChatStream)

_LENGTHS = ("max_new_tokens", "max_tokens", "min_new_tokens", "min_tokens")
_FACTORS = ("n", "num_return_sequences", "best_of", "logprobs", "prompt_logprobs")


async def open_within_cap(
    llm: LLM, open_stream: Callable[..., Awaitable[S]], options: Mapping[str, Any], num_prompts: int = 1
) -> S:
    """As with the context, a default limit shrinks to the room that there is, and a request's own must fit."""
    given = GenerationConfig.checked({name: options[name] for name in (*_LENGTHS, *_FACTORS) if name in options})

    def setting(name: str) -> Any:
        return given.get(name, getattr(llm.config.generation_config, name))

    num_choices = num_prompts * max(setting("n"), setting("best_of") or 1)
    room = _room(num_choices, setting("logprobs"))
    stream = None
    if room < min(setting("max_new_tokens") or llm.context_length, llm.context_length):
        if (length := given.get("max_new_tokens", setting("min_new_tokens"))) > room:
            raise _too_large("max_tokens", length, num_choices, setting("logprobs"))
        with contextlib.suppress(LimitTooHighError):  # The context leaves still less.
            stream = await open_stream(**{**options, "max_new_tokens": room})
    stream = stream or await open_stream(**options)
    # Only now is the prompt's length known. Its logprobs are repeated in each choice.
    num_top, num_echoes = setting("prompt_logprobs"), num_prompts * setting("n")
    if num_top is not None and stream.usage.prompt_tokens > _room(num_echoes, num_top):
        await stream.aclose()
        raise _too_large("prompt", stream.usage.prompt_tokens, num_echoes, num_top)
    return stream


def _room(num_choices: int, num_top: int | None) -> int:
    return MAX_REPLY_ENTRIES // (num_choices * (1 + (num_top or 0)))


def _too_large(param: str, length: int, num_choices: int, num_top: int | None) -> ValidationError:
    return ValidationError(
        f"The reply would be over this server's limit of {MAX_REPLY_ENTRIES} tokens and logprobs: it has {num_choices} "
        f"choices of {length} tokens, with {num_top or 0} logprobs beside each. Keep {param} to "
        f"{_room(num_choices, num_top)} tokens, or ask for fewer choices or logprobs.",
        param=param,
    )
