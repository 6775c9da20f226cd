"""A prompt's token ids, checked against the model's vocabulary and context."""

import numbers
from collections.abc import Iterable, Sequence

from openllm.text.templates.chat_format import ChatPrompt
from openllm.text.tokenizers.tokenizer import Tokenizer, encode_with_one_bos
from openllm_core.exceptions import ContextLengthError, ValidationError

_SLICE_LENGTH = 65536
_NUM_TOKENS_AT_A_CUT = 32
"""More than cutting a text in two can add to its count."""


def encode_text(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    _check_text(text)
    if add_special_tokens and not (isinstance(text, ChatPrompt) and text.has_special_tokens):
        return encode_with_one_bos(tokenizer, text)
    return tokenizer.encode(text, add_special_tokens=False)


def refuse_huge_text(tokenizer: Tokenizer, text: str, context_length: int, *, param: str) -> None:
    """Refuse a text that is far too long, at a cost that follows the context's length and not the text's."""
    if len(text) <= _SLICE_LENGTH:
        return
    num_tokens = 0
    for start in range(0, len(text), _SLICE_LENGTH):
        piece = text[start : start + _SLICE_LENGTH]
        num_tokens += len(encode_text(tokenizer, piece, add_special_tokens=False)) - _NUM_TOKENS_AT_A_CUT
        if num_tokens > context_length and start + len(piece) < len(text):
            raise ContextLengthError(
                f"The model's maximum context length is {context_length} tokens, but the prompt has {len(text)} "
                f"characters and more than {num_tokens} tokens. Shorten it.",
                param=param,
            )


def read_token_ids(token_ids: Sequence[int], vocab_size: int, *, param: str) -> list[int]:
    if not isinstance(token_ids, list | tuple):
        raise ValidationError(f"{param} must be a list of token ids, not {type(token_ids).__name__}.", param=param)
    kinds: set[type] = set(map(type, token_ids))
    if bool in kinds or not all(issubclass(kind, numbers.Integral) for kind in kinds):
        raise ValidationError(f"{param} holds something that is not a token id.", param=param)
    check_range(token_ids, vocab_size, param=param)
    return list(map(int, token_ids))


def check_range(token_ids: Iterable[int], vocab_size: int, *, param: str) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            message = f"{param} holds the token id {token_id}, but the model's ids are 0 to {vocab_size - 1}."
            raise ValidationError(message, param=param)


def _check_text(text: object) -> None:
    if not isinstance(text, str):
        raise ValidationError(f"The prompt must be a string, not {type(text).__name__}.", param="prompt")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"The prompt is not valid Unicode: it holds the lone surrogate {text[error.start]!a}."
        raise ValidationError(message, param="prompt") from error
