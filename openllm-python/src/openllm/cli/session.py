"""The turns of `openllm run`, and how an answer is shown."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from openllm.cli import terminal
from openllm.llm.llm import LLM, traits_of
from openllm.text.images.picture import Picture
from openllm.text.templates.content import Content, Piece, content_of
from openllm_core import ChatOutput
from openllm_core.exceptions import ValidationError


class ChatSession:
    def __init__(self, llm: LLM, system: str | None) -> None:
        self.llm = llm
        self.system = system
        self.overrides: dict[str, Any] = {}
        self.turns: list[tuple[Content, str]] = []
        """Each question, with as much of its answer as was shown."""
        self.attached: list[Picture] = []
        """For the next question."""
        if len(llm.adapters) > 1:
            raise ValidationError("`openllm run` answers with one adapter. Give --adapter-id once.")
        self._adapter_name = next(iter(llm.adapters), None)

    @property
    def sees(self) -> bool:
        return traits_of(self.llm).sees()

    def attach(self, pictures: Sequence[Picture]) -> None:
        if pictures:
            traits_of(self.llm).check_sees()
        self.attached += pictures

    def question(self, pieces: Sequence[Piece]) -> Content:
        """It takes what is attached."""
        pictures, self.attached = self.attached, []
        return content_of([*pictures, *pieces])

    def whole_answer(self, question: Content) -> ChatOutput:
        return self.llm.chat(self._messages(self.turns, question), adapter_name=self._adapter_name)

    def show_answer(self, question: Content, *, is_exact: bool = False) -> None:
        """Stream the answer to standard output. `is_exact` adds nothing to it, not even a line end."""
        writer, pace, answer = terminal.TextWriter(is_exact=is_exact), Pace(), ""
        try:
            with closing(self._deltas(question)) as deltas:
                for delta in deltas:
                    pace.record(delta)
                    answer += delta.text
                    writer.write_thought(delta.reasoning or "")
                    writer.write(delta.text)
        finally:
            if answer:
                self.turns.append((question, answer))
            writer.end_line()
        terminal.show_note(pace.summary())

    def _deltas(self, question: Content) -> Generator[ChatOutput, None, None]:
        turns = self._turns_that_fit(question)
        messages = self._messages(turns, question)
        with closing(self.llm.chat_iterator(messages, adapter_name=self._adapter_name, **self.overrides)) as deltas:
            first = next(deltas)  # a question that is refused must not cost any history
            if num_dropped := len(self.turns) - len(turns):
                self.turns = turns
                oldest = "oldest turn is" if num_dropped == 1 else f"{num_dropped} oldest turns are"
                terminal.show_note(f"The context is full, so the {oldest} forgotten.")
            yield first
            yield from deltas

    def _turns_that_fit(self, question: Content) -> list[tuple[Content, str]]:
        """The latest turns that leave room for an answer: its limit, or else a quarter of the context."""
        limit = self.llm.config.generation_config.updated(**self.overrides).max_new_tokens
        room = self.llm.context_length - (limit or self.llm.context_length // 4)
        turns = self.turns
        while (
            turns
            and len(self.llm.tokenize_chat(self._messages(turns, question), adapter_name=self._adapter_name)) > room
        ):
            turns = turns[1:]
        return turns

    def _messages(self, turns: list[tuple[Content, str]], question: Content) -> list[dict[str, Content]]:
        messages: list[dict[str, Content]] = [{"role": "system", "content": self.system}] if self.system else []
        for asked, answered in turns:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        return [*messages, {"role": "user", "content": question}]


class Pace:
    """Tokens a second, from the first token on: reading the prompt is counted apart."""

    def __init__(self) -> None:
        self._start = time.monotonic()
        self._first = self._last = self._start
        self._num_first_tokens = self._num_tokens = 0
        self._is_cut = False

    def record(self, delta: ChatOutput) -> None:
        self._last = time.monotonic()
        self._num_tokens = delta.usage.completion_tokens if delta.usage else self._num_tokens + len(delta.token_ids)
        if not self._num_first_tokens:
            self._first, self._num_first_tokens = self._last, self._num_tokens
        self._is_cut |= delta.finish_reason == "length"

    def summary(self) -> str:
        parts = ["1 token" if self._num_tokens == 1 else f"{self._num_tokens} tokens"]
        if self._num_tokens > self._num_first_tokens and self._last > self._first:
            parts.append(f"{(self._num_tokens - self._num_first_tokens) / (self._last - self._first):.1f} tokens/s")
        parts.append(f"first after {self._first - self._start:.2f} s")
        if self._is_cut:
            parts.append("cut at the length limit")
        return ", ".join(parts)
