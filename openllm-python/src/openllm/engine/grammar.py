"""Keeps an output inside a JSON schema, a regular expression or a grammar, with llguidance."""

import asyncio
import threading
from collections.abc import Callable, Collection
from typing import Any

import llguidance
import numpy as np

from openllm.engine.sampler import Floats
from openllm_core.backend import Constraint
from openllm_core.exceptions import GenerationError, UnsupportedError, ValidationError

JSON_OPTIONS: Any = {
    # Given free whitespace, a small model may write nothing else. One optional space keeps the usual style open.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    # A schema could ask for these under "x-guidance", and would then not be enforced.
    "lenient": False,
    "coerce_one_of": False,
}
_LIMITS = llguidance.LLParserLimits(verbose_errors=False)
_BIAS_BY_BYTE = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)
"""What each byte of a bit mask adds to its eight logits."""


class Grammar:
    """Where one choice stands in its constraint."""

    def __init__(self, matcher: llguidance.LLMatcher, eos_token_id: int) -> None:
        self._matcher = matcher
        self._eos_token_id = eos_token_id

    @property
    def is_complete(self) -> bool:
        """Whether the output satisfies the constraint and nothing can follow it."""
        return self._matcher.is_stopped()

    def fork(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._eos_token_id)

    def mask(self, logits: Floats, end_ids: Collection[int]) -> None:
        """Forbid what cannot come next. The end tokens are allowed exactly where the output may end."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_if_failed()
        bias = _BIAS_BY_BYTE.take(bits, axis=0).ravel()
        bias[self._eos_token_id] = -np.inf  # llguidance knows one end token, and it need not be the request's
        bias[list(end_ids)] = 0 if self._matcher.is_accepting() else -np.inf
        logits += bias[: len(logits)]

    def append(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        if self._matcher.is_error():
            raise GenerationError(f"The constraint could not be followed: {_one_line(self._matcher.get_error())}")


class GrammarCompiler:
    """Compiles constraints for one vocabulary. That can take a second, so call it on a thread of its own."""

    def __init__(self, make_tokenizer: Callable[[], llguidance.LLTokenizer]) -> None:
        self._make_tokenizer = make_tokenizer
        self._tokenizer: llguidance.LLTokenizer | None = None
        self._lock = threading.Lock()

    @classmethod
    def from_json(cls, tokenizer_json: Callable[[], str] | None, vocab_size: int) -> "GrammarCompiler | None":
        return None if tokenizer_json is None else cls(lambda: llguidance.LLTokenizer(tokenizer_json(), vocab_size))

    def compile(self, constraint: Constraint) -> Grammar:
        tokenizer = self._load_tokenizer()
        try:
            source = _translate(constraint)
        except ValueError as error:
            raise _refusal(constraint, str(error)) from None
        matcher = llguidance.LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some limits are only met here
        if matcher.is_error():
            raise _refusal(constraint, matcher.get_error())
        return Grammar(matcher, tokenizer.eos_token)

    def _load_tokenizer(self) -> llguidance.LLTokenizer:
        with self._lock:
            if self._tokenizer is None:
                try:
                    self._tokenizer = self._make_tokenizer()
                except UnsupportedError:
                    raise
                except ValueError as error:
                    raise UnsupportedError(
                        f"This model's tokenizer does not allow structured output: {_one_line(str(error))}",
                        param="response_format",
                    ) from None
            return self._tokenizer


async def compile_constraint(compiler: GrammarCompiler | None, constraint: Constraint | None) -> Grammar | None:
    if constraint is None:
        return None
    if compiler is None:
        raise UnsupportedError("Structured output needs the model's tokenizer.json.", param="response_format")
    return await asyncio.to_thread(compiler.compile, constraint)


def _translate(constraint: Constraint) -> str:
    if constraint.kind != "json_schema":
        return llguidance.grammar_from(constraint.kind, constraint.source)
    schema = "{}" if constraint.source.strip() == "true" else constraint.source  # llguidance takes only objects
    return llguidance.LLMatcher.grammar_from_json_schema(schema, overrides=JSON_OPTIONS)


def _refusal(constraint: Constraint, reason: str) -> ValidationError:
    name = "JSON schema" if constraint.kind == "json_schema" else constraint.kind
    return ValidationError(f"The {name} cannot be enforced: {_one_line(reason)}", param="response_format")


def _one_line(message: str) -> str:
    return " ".join(message.split())[:300]
