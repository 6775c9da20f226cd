"""What backends check of a request before it reaches kernels that check no index."""

from collections.abc import Collection
from itertools import chain

from openllm_core.backend import Request
from openllm_core.exceptions import ContextLengthError, ValidationError


def check_token_ids(request: Request, vocab_size: int) -> None:
    if not request.token_ids:
        raise ValidationError("The prompt is empty: give at least one token.", param="prompt")
    config = request.config
    ids_by_param: dict[str, Collection[int]] = {
        "prompt": request.token_ids,
        "logit_bias": config.logit_bias,
        "suppress_tokens": config.suppress_tokens,
        "bad_words_ids": list(chain.from_iterable(config.bad_words_ids)),
        "stop_token_ids": config.stop_token_ids,
        "eos_token_id": config.eos_token_id,
    }
    for param, token_ids in ids_by_param.items():
        for token_id in (min(token_ids), max(token_ids)) if token_ids else ():
            if not 0 <= token_id < vocab_size:
                message = f"{param} holds the token id {token_id}, and the model's ids run from 0 to {vocab_size - 1}."
                raise ValidationError(message, param=param)


def check_length(request: Request, context_length: int, *, is_encoder_decoder: bool = False) -> None:
    num_prompt, num_new = len(request.token_ids), request.config.max_new_tokens
    if num_new is None:
        raise ValidationError("A request to a backend must set max_new_tokens.", param="max_new_tokens")
    if (max(num_prompt, num_new) if is_encoder_decoder else num_prompt + num_new) > context_length:
        raise ContextLengthError(
            f"The prompt has {num_prompt} tokens and {num_new} more are asked for, but the context holds "
            f"{context_length}: shorten the prompt or lower max_new_tokens.",
            param="prompt",
        )
