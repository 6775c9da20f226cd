"""From a prompt with a placeholder for each image, to the tokens that stand for each.

As in transformers, the placeholders are replaced in the text, which is then tokenized whole.
"""

import bisect
import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from openllm.text.images.picture import Picture
from openllm.text.templates import literal_text
from openllm.text.templates.prompt import ChatPrompt
from openllm.text.tokenizers.tokenizer import Tokenizer
from openllm_core.exceptions import UnsupportedError, ValidationError


class Span(NamedTuple):
    start: int
    end: int
    placeholder: list[int]
    """In its place, these give the prompt as the template wrote it."""


class _Core(NamedTuple):
    """An image's tokens from its first added one to its last. The text outside them may merge with its neighbours."""

    start: int
    end: int
    lead: bytes
    trail: bytes


def pictures_of(prompt: object) -> Sequence[Picture]:
    """Those of a rendered chat, also in what a hook has made of it."""
    if not isinstance(prompt, str):
        return ()
    chat = prompt if isinstance(prompt, ChatPrompt) else literal_text.prompt_in_hook()
    return chat.pictures if isinstance(chat, ChatPrompt) and _places(prompt, chat.placeholder) else ()


def expanded(prompt: str, placeholder: str, texts: Sequence[str]) -> ChatPrompt:
    """With the `texts` in place of the placeholders, and with no images left to expand."""
    places = _places(prompt, placeholder)
    if len(places) != len(texts):
        message = f"The prompt has {len(places)} of {placeholder} for {len(texts)} images: a hook must keep each one."
        raise ValidationError(message, param="messages")
    starts = [0, *(place + len(placeholder) for place in places)]
    pieces = (prompt[start:end] + text for start, end, text in zip(starts, [*places, None], [*texts, ""], strict=True))
    growths = [0, *itertools.accumulate(len(text) - len(placeholder) for text in texts)]

    def shifted(positions: Sequence[int]) -> tuple[int, ...]:
        return tuple(position + growths[bisect.bisect(starts, position) - 1] for position in positions)

    whole = ChatPrompt("".join(pieces))
    whole.cuts = shifted(literal_text.cuts_of(prompt))
    whole.has_special_tokens = isinstance(prompt, ChatPrompt) and prompt.has_special_tokens
    whole.forks = shifted(prompt.forks) if isinstance(prompt, ChatPrompt) else ()
    return whole


def find_spans(tokenizer: Tokenizer, token_ids: list[int], placeholder: str, texts: Sequence[str]) -> list[Span]:
    """Where the `texts` lie in the tokens of the expanded prompt."""
    added = {token_id: name for name, token_id in tokenizer.added_tokens.items()}
    cores: list[_Core] = []
    for text in texts:
        own = tokenizer.encode(text, add_special_tokens=False)
        lead = trail = ""
        if places := [place for place, token_id in enumerate(own) if token_id in added]:
            own = own[places[0] : places[-1] + 1]
            lead, trail = text.partition(added[own[0]])[0], text.rpartition(added[own[-1]])[2]
        start = _find(token_ids, own, cores[-1].end if cores else 0)
        cores.append(_Core(start, start + len(own), lead.encode(), trail.encode()))

    spans: list[Span] = []
    for core, following in itertools.pairwise([*cores, _Core(len(token_ids), len(token_ids), b"", b"")]):
        start, end, before, after = core.start, core.end, b"", b""
        while len(before) < len(core.lead) and start > (spans[-1].end if spans else 0):
            start -= 1
            before = tokenizer.token_bytes(token_ids[start]) + before
        while len(after) < len(core.trail) and end < following.start:
            after += tokenizer.token_bytes(token_ids[end])
            end += 1
        after = after[len(core.trail) :].removesuffix(following.lead if end == following.start else b"")
        written = (before[: -len(core.lead) or None] + placeholder.encode() + after).decode(errors="replace")
        spans.append(Span(start, end, tokenizer.encode(written, add_special_tokens=False)))
    return spans


def _places(prompt: str, placeholder: str) -> list[int]:
    """One that a user spelled has a cut within it."""
    if not placeholder:
        return []
    cuts = literal_text.cuts_of(prompt)
    found = re.finditer(re.escape(placeholder), prompt)
    return [each.start() for each in found if bisect.bisect(cuts, each.start()) == bisect.bisect_left(cuts, each.end())]


def _find(token_ids: list[int], run: list[int], first: int) -> int:
    for start in range(first, len(token_ids)):
        if token_ids[start] == run[0] and token_ids[start : start + len(run)] == run:
            return start
    raise UnsupportedError("The model's tokenizer lacks the tokens that stand for an image.", param="messages")
