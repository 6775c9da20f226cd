"""Keeps what users wrote from becoming the tokens that a template or a reply's format uses as markers.

Before a template sees a text, a guard is put after each character that may start a marker, since a template may join
texts or cut pieces out of them. Afterwards the guards are taken out, and the prompt remembers those that lay within a
marker. There it is cut for the tokenizer.
"""

import bisect
import contextlib
import contextvars
import itertools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from openllm.text.tokenizers.tokenizer import Tokenizer, encode_with_one_bos

_GUARD = "\U000e01ef\U000e01ee"
"""Two variation selectors, which no text has in a row. Neither `repr` nor `trim` changes them."""
_ESCAPED_GUARD = json.dumps(_GUARD)[1:-1]
_BRACKETS = "<[]|｜"
_CONTROL = re.compile(r"<[|｜].+[|｜]>|</?(think|tool_call|tool_response)>")
"""Qwen and DeepSeek do not mark all their control tokens as special."""
_CONTEXT = 24
"""The characters on each side by which a cut is found again in a prompt that a hook has rewritten."""


class CutText(str):
    """A text that no token may span at its `cuts`."""

    cuts: tuple[int, ...] = ()

    def start(self, length: int) -> "CutText":
        start = CutText(self[:length])
        start.cuts = self.cuts[: bisect.bisect_left(self.cuts, length)]
        return start


_in_hook: contextvars.ContextVar[CutText | None] = contextvars.ContextVar("prompt_in_hook", default=None)


class Guards:
    def __init__(self, markers: Collection[str]) -> None:
        markers = sorted((marker for marker in markers if len(marker) > 1), key=len, reverse=True)
        wordlike = [re.escape(marker) for marker in markers if marker[0] not in _BRACKETS]
        self._starts = re.compile("|".join([f"[{re.escape(_BRACKETS)}]", *(f"(?={each})." for each in wordlike)]), re.S)
        self._markers = re.compile(f"(?=({'|'.join(map(re.escape, markers))}))") if markers else None

    def put_in(self, value: Any) -> Any:
        """Into a text, or all the texts within lists and dicts."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{_GUARD}", value) if self._markers else value
        if isinstance(value, Mapping):
            return {self.put_in(key) if isinstance(key, str) else key: self.put_in(item) for key, item in value.items()}
        return list(map(self.put_in, value)) if isinstance(value, list | tuple) else value

    def take_out(self, guarded: str) -> tuple[str, tuple[int, ...]]:
        """The text without them, and its cuts."""
        pieces = guarded.replace(_ESCAPED_GUARD, _GUARD).split(_GUARD)
        text, places = "".join(pieces), list(itertools.accumulate(map(len, pieces[:-1])))
        cuts = set()
        for marker in self._markers.finditer(text) if self._markers and places else ():
            following = bisect.bisect(places, marker.start())
            if following < len(places) and places[following] < marker.end(1):
                cuts.add(places[following])
        return text, tuple(sorted(cuts))


def control_tokens(tokenizer: Tokenizer) -> list[str]:
    added = tokenizer.added_tokens.items()
    return [text for text, token_id in added if token_id in tokenizer.special_ids or _CONTROL.fullmatch(text)]


def cut_markers(text: str, markers: Collection[str]) -> CutText:
    """For a text that is all a user's, and meets no template."""
    cut = CutText(text)
    if pattern := "|".join(re.escape(marker) for marker in markers if len(marker) > 1):
        cut.cuts = tuple(found.start() + 1 for found in re.finditer(f"(?={pattern})", text))
    return cut


def cuts_of(text: str) -> Sequence[int]:
    return text.cuts if isinstance(text, CutText) else _cuts_from_hook(text)


def encode(tokenizer: Tokenizer, text: str, *, add_special_tokens: bool) -> list[int]:
    first, *others = (text[start:end] for start, end in itertools.pairwise([0, *cuts_of(text), len(text)]))
    token_ids = tokenizer.encode(first, add_special_tokens=False) if others or not add_special_tokens else []
    # After a line break, so that a piece gets no space in front as the start of a text may.
    lead = tokenizer.encode("\n", add_special_tokens=False) if others else []
    rest = []
    for piece in others:
        led = tokenizer.encode(f"\n{piece}", add_special_tokens=False)
        rest += led[len(lead) :] if led[: len(lead)] == lead else tokenizer.encode(piece, add_special_tokens=False)
    if not add_special_tokens:
        return token_ids + rest
    whole = encode_with_one_bos(tokenizer, first)
    ends = (end for end in range(len(token_ids), len(whole)) if whole[end - len(token_ids) : end] == token_ids)
    end = next(ends, len(whole))  # Some tokenizers add a token after the text too.
    return whole[:end] + rest + whole[end:]


@contextlib.contextmanager
def passing_through_hook(prompt: str) -> Iterator[None]:
    """A hook that adds to a prompt makes a plain string of it. Within this, such a string keeps the prompt's cuts."""
    token = _in_hook.set(prompt if isinstance(prompt, CutText) else None)
    try:
        yield
    finally:
        _in_hook.reset(token)


def prompt_in_hook() -> CutText | None:
    return _in_hook.get()


def _cuts_from_hook(text: str) -> list[int]:
    if not ((prompt := _in_hook.get()) and prompt.cuts):
        return []
    if starts := [found.start() for found in re.finditer(re.escape(prompt), text)]:
        return [start + cut for start in starts for cut in prompt.cuts]
    surroundings = {(prompt[max(0, cut - _CONTEXT) : cut], prompt[cut : cut + _CONTEXT]) for cut in prompt.cuts}
    patterns = (f"(?<={re.escape(before)})(?={re.escape(after)})" for before, after in surroundings)
    return sorted({found.start() for pattern in patterns for found in re.finditer(pattern, text)})
