"""Learning what a chat template refuses or drops, by rendering conversations of our own, and how to get around it."""

import itertools
import re
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple

from openllm.text.replies.formats import CALL_FORMATS, HERMES, CallFormat
from openllm.text.replies.notation import pattern_of
from openllm.text.templates import reshaping
from openllm.text.templates.messages import Message
from openllm.text.templates.reshaping import Messages, Reshape
from openllm.text.templates.template import PROBE_DESCRIPTION, PROBE_TOOLS, ChatTemplate

_TEXT = "7301949"
"""Each text of a probe is these digits and two more, which no filter of a template changes."""
_ROLES = {"S": "system", "U": "user", "A": "assistant"}


class _Fault(NamedTuple):
    """Conversations that a template may get wrong, and what to try then, the least change first."""

    probes: Sequence[str]
    cures: Sequence[Reshape]


def probe_messages(shape: str) -> list[Message]:
    """`S`, `U` and `A` are turns by their roles, and `_` makes one empty. `C12` calls twice, `A1` speaks and calls.

    `R1` is the result of call 1, and `R1!` one whose id must show. `C1~` has arguments that were cut short.
    """
    texts = (f"{_TEXT}{number:02}" for number in itertools.count())
    messages: list[Message] = []
    for turn in shape.split():
        content = "" if turn[0] == "C" or "_" in turn else next(texts)
        message: dict[str, object] = {"role": _ROLES.get(turn[0], "assistant"), "content": content}
        ids = [f"{_TEXT}9{digit}" if "!" in shape else f"call_{digit * 12}" for digit in filter(str.isdigit, turn)]
        if turn[0] == "R":
            message |= {"role": "tool", "tool_call_id": ids[0]}
        elif ids:
            given = [f'{{"text": "{next(texts)}' if "~" in turn else {"text": next(texts)} for _ in ids]
            functions = [{"name": "find", "arguments": arguments} for arguments in given]
            calls = [{"id": id_, "type": "function", "function": f} for id_, f in zip(ids, functions, strict=True)]
            message |= {"tool_calls": calls, "reasoning_content": "Hm.", "thinking": "Hm."}
        messages.append(message)
    return messages


class Fitting:
    """It changes nothing in a conversation that the template handles well."""

    def __init__(self, template: ChatTemplate, *, has_own_calls: bool = False) -> None:
        """With `has_own_calls`, its calls can be read even if their format is none of ours."""
        self._template = template
        self._has_own_calls = has_own_calls

    def fit(self, messages: Messages, *, is_plain: bool = False) -> Messages:
        """If `is_plain`, the template gets nothing but text, from the system, and then from each side in turn."""
        for cure in self._plain_cures if is_plain else self._cures:
            messages = cure(messages)
        return messages

    @cached_property
    def lists_tools(self) -> bool:
        prompt = self._template.probe(probe_messages("U"), tools=PROBE_TOOLS, add_generation_prompt=True)
        return PROBE_DESCRIPTION in (prompt or "") and self._knows_calls

    @cached_property
    def own_formats(self) -> tuple[CallFormat, ...]:
        """The template's own comes first. Empty if it has none that we know."""
        written = [self._render(cure(probe_messages("U C1 R1")), tools=True) or "" for cure in _CALL_CURES]
        replies = [text.partition(f"{_TEXT}00")[2] for text in written if f"{_TEXT}01" in text]
        candidates = [(form, group) for group in CALL_FORMATS for form in group]
        found = [(form, group) for form, group in candidates if any(_is_written(form, reply) for reply in replies)]
        source = self._template.source if re.search(r"\btool(s|_calls)\b", self._template.source) else ""
        found += [(form, group) for form, group in candidates if any(sign in source for sign in form.signs)]
        return tuple(dict.fromkeys([found[0][0], *found[0][1]])) if found else ()

    @cached_property
    def formats(self) -> tuple[CallFormat, ...]:
        """A model that knows no tools is taught to call them as Hermes does."""
        return self.own_formats or (() if self._has_own_calls else next(g for g in CALL_FORMATS if g[0] is HERMES))

    @property
    def written_format(self) -> CallFormat:
        return self.formats[0] if self.formats else HERMES

    @property
    def _knows_calls(self) -> bool:
        return bool(self.own_formats) or self._has_own_calls

    @cached_property
    def _cures(self) -> list[Reshape]:
        """A cure may make what a later one cures, so they are learnt from the last to the first."""
        as_text = partial(reshaping.calls_as_text, form=self.written_format)
        beside_text = partial(as_text, only_beside_text=True)
        split = reshaping.split_text_from_calls
        plain = _both(reshaping.results_as_text, as_text)
        faults = [
            _Fault(["S U A S U", "U S A U", "U C1 R1 S"], [reshaping.attach_late_system_text]),
            _Fault(["S S U"], [reshaping.merge_system_texts]),
            _Fault(["S U", "S U C1 R1"], [reshaping.without_system_role_after_user, reshaping.without_system_role]),
            _Fault(["U C1 U", "U R1", "U A R1", "U C1 R1 R2", "U C1 A"], [reshaping.pair_results]),
            _Fault(["U C12 R2! R1!"], [reshaping.sort_results]),
            _Fault(["U C1~ R1"], [reshaping.arguments_as_objects]),
            _Fault(["U A1 R1 A U"], [beside_text, split, partial(split, filler=True)]),
            _Fault(["U C12 R1 R2 A U"], [reshaping.one_call_a_turn]),
            _Fault(["U C1 R1 U"], [reshaping.answer_before_user]),
            _Fault(["U C1 R1 A U", "U C1 R1 C2 R2"], [*_CALL_CURES, as_text, plain] if self._knows_calls else []),
            _Fault(["A U", "S A U", "S"], [reshaping.start_with_user]),
            _Fault(["U U", "U A A U"], [reshaping.merge_repeated_roles, reshaping.separate_repeated_roles]),
            _Fault(["U A_ U", "U_ A U"], [reshaping.fill_empty_texts]),
            _Fault(["U A U"], [reshaping.add_empty_thoughts]),
        ]
        cures: list[Reshape] = []
        for probes, candidates in reversed(faults):
            if not candidates:
                cures.insert(0, plain)
            elif not self._passes(probes, cures):
                cures.insert(
                    0, next((each for each in candidates if self._passes(probes, [each, *cures])), candidates[-1])
                )
        return cures

    @cached_property
    def _plain_cures(self) -> list[Reshape]:
        return [
            reshaping.attach_late_system_text,
            reshaping.sort_results,
            reshaping.results_as_text,
            partial(reshaping.calls_as_text, form=self.written_format),
            reshaping.merge_system_texts,
            *([] if self._passes(["S U"], []) else [reshaping.without_system_role]),
            reshaping.start_with_user,
            reshaping.merge_repeated_roles,
            reshaping.fill_empty_texts,
            reshaping.add_empty_thoughts,
        ]

    def _passes(self, shapes: Sequence[str], cures: Sequence[Reshape]) -> bool:
        for shape in shapes:
            messages: Messages = probe_messages(shape)
            texts = re.findall(rf"{_TEXT}\d\d", str(messages))
            for cure in cures:
                messages = cure(messages)
            render = partial(self._render, tools=self.lists_tools and any(map(str.isdigit, shape)))
            prompt = render(messages)
            places = [prompt.find(text) for text in texts] if prompt is not None else [-1]
            # A system text that is moved to the front spoils the cached prefix.
            if -1 in places or (" S" in shape and places != sorted(places)):
                return False
            # A result that is written as the user's words is lost as a result.
            as_user = [{"role": "user", "content": m["content"]} if m["role"] == "tool" else m for m in messages]
            if "C1 R1 A" in shape and as_user != messages and render(as_user) == prompt:
                return False
        return True

    def _render(self, messages: Messages, *, tools: bool) -> str | None:
        prompt = self._template.probe(messages, tools=PROBE_TOOLS if tools else None, add_generation_prompt=True)
        return prompt if prompt is not None or not tools else self._render(messages, tools=False)


def _both(first: Reshape, second: Reshape) -> Reshape:
    return lambda messages: second(first(messages))


_CALL_CURES = (reshaping.name_results, reshaping.shorten_call_ids, reshaping.arguments_as_json)


def _is_written(form: CallFormat, reply: str) -> bool:
    start = pattern_of((form.open + form.head).replace("{name}", "find") + (form.pairs.key if form.pairs else "{"))
    return start.search(reply) is not None
