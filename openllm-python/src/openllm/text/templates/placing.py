"""Gets each image of a conversation to a place where the chat template shows it.

While a conversation is reshaped, a numbered mark in a message's text stands for each image. No user can write one,
since a guard follows every `<` of theirs.
"""

import itertools
import re
from collections.abc import Collection, Iterator
from functools import cached_property

from openllm.text.templates.content import Content, pieces_in
from openllm.text.templates.fitting import Fitting, probe_messages
from openllm.text.templates.messages import Message
from openllm.text.templates.reshaping import Messages, sort_results
from openllm.text.templates.template import PROBE_TOOLS, ChatTemplate

MOVED = "[image]"
"""Stays where an image was taken from, so that a tool's result is not empty."""

_MARK = re.compile("(<\ue001[0-9]+>)")
_PROBES = {
    "system": [("S U A U", 0)],
    "assistant": [("U A U", 1), ("U A1 R1 A U", 1)],  # Gemma 4 writes a call's result before the text beside the call.
    "tool": [("U C1 R1 A U", 2)],
}
"""Conversations, and which of their turns has the role."""


def marked(content: Content, numbers: Iterator[int]) -> str:
    return "".join(piece if isinstance(piece, str) else f"<\ue001{next(numbers)}>" for piece in pieces_in(content))


def numbers_in(messages: Messages) -> list[int]:
    return [int(mark[2:-1]) for message in messages for mark in _MARK.findall(message["content"])]


class Placing:
    def __init__(self, template: ChatTemplate, fitting: Fitting, placeholder: str) -> None:
        self._template = template
        self._fitting = fitting
        self._placeholder = placeholder

    def moved(self, messages: Messages, *, is_plain: bool = False) -> Messages:
        """Images that the template would drop go to the user's next turn. If `is_plain`, all do."""
        roles = ["user"] if is_plain else self._roles
        if "tool" not in roles and numbers_in([message for message in messages if message["role"] == "tool"]):
            messages = sort_results(messages)  # As the template may, when it is too late for their images to follow.
        return _moved(messages, roles)

    def written(self, messages: Messages) -> Messages:
        """With parts in place of the marks, or with the placeholder itself for a template that knows no images."""
        if self._takes_parts:
            return list(map(_with_parts, messages))
        return [{**m, "content": _MARK.sub(lambda _: self._placeholder, m["content"])} for m in messages]

    @cached_property
    def _takes_parts(self) -> bool:
        messages = [_with_parts({"role": "user", "content": "<\ue0010>?"})]
        return (self._template.probe(messages, add_generation_prompt=True) or "").count(self._placeholder) == 1

    @cached_property
    def _roles(self) -> list[str]:
        return ["user", *(role for role, probes in _PROBES.items() if all(self._shows(*each) for each in probes))]

    def _shows(self, shape: str, place: int) -> bool:
        """Once, and in the order of the turns, by which the images are told apart."""
        messages = probe_messages(shape)
        before, following = messages[0]["content"] if place else "", messages[place + 1]["content"]
        messages[place] = {**messages[place], "content": messages[place]["content"] + "<\ue0010>"}
        tools = PROBE_TOOLS if "C" in shape and self._fitting.lists_tools else None
        prompt = self._template.probe(self.written(self._fitting.fit(messages)), tools=tools) or ""
        start, *rest = prompt.split(self._placeholder)
        return len(rest) == 1 and before in start and following in rest[0]


def _with_parts(message: Message) -> Message:
    if len(pieces := _MARK.split(message["content"])) == 1:
        return message
    kinds = itertools.cycle(["text", "image"])
    parts = [
        {"type": kind, "text": piece} if kind == "text" else {"type": kind}
        for piece, kind in zip(pieces, kinds, strict=False)
        if piece
    ]
    return {**message, "content": parts}


def _moved(messages: Messages, roles: Collection[str]) -> Messages:
    """Nothing comes between a call and its results."""
    shaped: list[Message] = []
    waiting = ""
    for message in messages:
        if waiting and message["role"] == "user":
            message, waiting = {**message, "content": waiting + message["content"]}, ""
        elif waiting and message["role"] == "assistant":
            shaped.append({"role": "user", "content": waiting})
            waiting = ""
        if message["role"] not in roles:
            waiting += "".join(_MARK.findall(message["content"]))
            message = {**message, "content": _MARK.sub(MOVED, message["content"])}
        shaped.append(message)
    return [*shaped, {"role": "user", "content": waiting}] if waiting else shaped
