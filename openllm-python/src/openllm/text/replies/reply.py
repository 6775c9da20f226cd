"""What a parser has found in a chat reply."""

import secrets
import string
from collections.abc import Mapping
from typing import Any

from openllm_core.schemas import ChatOutput, ToolCall

CALL_ID_LENGTH = 9
"""Mistral's templates take ids of nine letters and digits only, and every other takes those too."""

Tools = Mapping[str, Mapping[str, Any]]
"""Each tool's parameters, as a JSON schema, by its name."""


class Reply:
    """Gathers what a parser finds into the next delta. Space that only sets the parts apart is dropped."""

    def __init__(self, tools: Tools, *, parallel: bool, is_forced: bool) -> None:
        self.tools = tools
        self.is_forced = is_forced
        self.answer = ""
        """All its text so far."""
        self.num_calls = 0
        self._parallel = parallel
        self._delta = ChatOutput()
        self._call: ToolCall | None = None
        self._space = ""

    @property
    def takes_calls(self) -> bool:
        return self._parallel or not self.num_calls

    def text(self, text: str) -> None:
        self.answer += text
        self._delta.text += self._hold_space(text)

    def reasoning(self, text: str) -> None:
        if text := self._hold_space(text):
            self._delta.reasoning = (self._delta.reasoning or "") + text

    def end_reasoning(self) -> None:
        self._space = ""

    def begin_call(self, name: str) -> None:
        self._space = ""
        self._call = None
        if self.takes_calls:
            call_id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(CALL_ID_LENGTH))
            self._call = ToolCall(self.num_calls, call_id, name, "")
            self._delta.tool_calls.append(ToolCall(self.num_calls, call_id, name, ""))
            self.num_calls += 1

    def arguments(self, text: str) -> None:
        if not text or not (call := self._call):
            return
        if not self._delta.tool_calls:
            self._delta.tool_calls.append(ToolCall(call.index, call.id, call.name, ""))
        self._delta.tool_calls[-1].arguments += text

    def take(self, *, last: bool) -> ChatOutput:
        delta, self._delta = self._delta, ChatOutput()
        if last and not self.num_calls:
            delta.text += self._space
        return delta

    def _hold_space(self, text: str) -> str:
        words = text.rstrip()
        if not words:
            self._space += text
            return ""
        space, self._space = self._space, text[len(words) :]
        return space + words
