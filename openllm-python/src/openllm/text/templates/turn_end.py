"""Learning from a chat template how the assistant's turn ends.

A fine-tune's files often name only its base model's end token, while it was trained to write what its template puts
after a reply. So we render a few conversations, and look at what follows the reply.
"""

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from openllm.text.templates.messages import Message
from openllm.text.templates.template import PROBE_TOOLS, ChatTemplate
from openllm.text.tokenizers.tokenizer import Tokenizer

# Digits, which no filter of a template changes.
_THOUGHT, _ANSWER, _ARGUMENT, _NEXT = "730194861", "730194862", "730194863", "730194864"

_QUESTION = {"role": "user", "content": "Hello"}
_THOUGHTS = dict.fromkeys(["reasoning_content", "thinking", "reasoning"], _THOUGHT)
_REPLY = {"role": "assistant", "content": _ANSWER, **_THOUGHTS}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "find", "arguments": {"text": _ARGUMENT}}}

_TAG = r"<[^<>\s]+>|\[[^\[\]\s]+\]"


class TurnEnd(NamedTuple):
    """What ends a reply, apart from the end tokens that the model's files name."""

    token_ids: tuple[int, ...] = ()
    stops: tuple[str, ...] = ()
    """For an end that the vocabulary has no token for."""


class _Marker(NamedTuple):
    """A special token or a tag."""

    text: str
    token_id: int | None


def find_turn_end(template: ChatTemplate, tokenizer: Tokenizer, end_ids: Collection[int]) -> TurnEnd:
    ending, before_next = _endings(template)
    last, past = _markers(ending, tokenizer), _markers(before_next, tokenizer)
    # Phi-3 adds EOS to the last turn alone, gpt-oss closes that one differently, and GLM leaves it open.
    closing = _common_start(last, past) or last or past
    if any(marker.token_id in end_ids for marker in closing):
        return TurnEnd()
    if not closing:  # A transcript, in which only the next speaker's name ends a turn.
        return TurnEnd(stops=(before_next.rstrip(),) if any(map(str.isalpha, before_next)) else ())
    separators = _separators(template, tokenizer)
    for marker in closing:
        if marker not in separators:
            return TurnEnd(stops=(marker.text,)) if marker.token_id is None else TurnEnd((marker.token_id,))
    return TurnEnd()


def _endings(template: ChatTemplate) -> tuple[str, str]:
    """What follows a reply that is the last message, and what lies between a reply and the next question."""
    closed, reopened = (template.probe([_QUESTION, _REPLY], add_generation_prompt=opens) for opens in (False, True))
    longer = template.probe([_QUESTION, _REPLY, {"role": "user", "content": _NEXT}], add_generation_prompt=True)
    before_next = _between(longer, _ANSWER, _NEXT)
    if before_next and closed == reopened:  # It may open another reply unasked.
        return "", before_next
    return _between(closed, _ANSWER), before_next


def _separators(template: ChatTemplate, tokenizer: Tokenizer) -> set[_Marker]:
    """What sets the thoughts, the text and the calls of one reply apart, and so is no end."""

    def find(reply: Message, first: str, second: str | None = None) -> set[_Marker]:
        return set(_markers(_between(template.probe([_QUESTION, reply], tools=PROBE_TOOLS), first, second), tokenizer))

    with_call = {**_REPLY, "tool_calls": [_CALL]}
    after_thoughts = find(_REPLY, _THOUGHT, _ANSWER) | find({**with_call, "content": ""}, _THOUGHT, _ARGUMENT)
    # What closes the call too does end a turn: Nemotron writes the text and the call as two.
    return after_thoughts | (find(with_call, _ANSWER, _ARGUMENT) - find(with_call, _ARGUMENT))


def _between(prompt: str | None, first: str, second: str | None = None) -> str:
    """Without a `second`, all that follows the `first`. Empty if either is missing."""
    _, has_first, rest = (prompt or "").rpartition(first)
    end = rest.find(second) if second else len(rest)
    return rest[:end] if has_first and end >= 0 else ""


def _markers(text: str, tokenizer: Tokenizer) -> list[_Marker]:
    # After a word, as in a reply: some tokenizers find an added token only after a space.
    token_ids = set(tokenizer.encode(f"a{text}", add_special_tokens=False))
    if unknown := tokenizer.special_tokens.get("unk_token"):
        token_ids -= set() if unknown in text else {tokenizer.token_id(unknown)}
    special = {
        tokenizer.token_bytes(token_id).decode(errors="replace").strip(): token_id
        for token_id in token_ids & tokenizer.special_ids
    }
    pattern = "|".join([*map(re.escape, sorted(filter(None, special), key=len, reverse=True)), _TAG])
    found = [(tag, special.get(tag, tokenizer.token_id(tag))) for tag in re.findall(pattern, text)]
    return [_Marker(tag, token_id if token_id in token_ids else None) for tag, token_id in found]


def _common_start(first: Sequence[_Marker], second: Sequence[_Marker]) -> list[_Marker]:
    common = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        common.append(one)
    return common
