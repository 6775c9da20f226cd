"""Keeps an output inside a JSON schema, a regular expression or a grammar, with llguidance in another process."""

import asyncio
import copy
import threading
import weakref
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray

from openllm.engine.constraints.messages import COMPILE_SECONDS, Compile, refusal
from openllm.engine.constraints.processes import ForkServer, MatcherProcess, OverLimitError, VocabularyLoader
from openllm.engine.constraints.vocabulary import Vocabulary
from openllm_core.backend import Constraint
from openllm_core.exceptions import UnsupportedError

_FIRST_TRY_SECONDS = 0.1
_SHORT_SOURCE_LENGTH = 16 * 2**10
_NUM_KEPT = 8
_MAX_REUSES = 32
"""The requests in one process share its limits, which no usual constraint must meet through their number."""

_BIAS_BY_BYTE = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, 0, -np.inf).astype(np.float32)
"""What each byte of a bit mask adds to its eight logits."""


class _Matcher:
    """Stands for a matcher in the other process, which is freed when this is."""

    def __init__(self, process: MatcherProcess, number: int) -> None:
        self.number = number
        self.is_shared = False
        weakref.finalize(self, process.release, number).atexit = False


class Grammar:
    """Where one choice stands in its constraint. Only `append` waits for the other process."""

    def __init__(self, process: MatcherProcess) -> None:
        self.process = process
        self._matcher = _Matcher(process, 0)
        self._position = process.compiled.position

    @property
    def seconds(self) -> float:
        """The processor time of its last step: compiling, or a token."""
        return self._position.seconds

    @property
    def is_complete(self) -> bool:
        """Whether the output satisfies the constraint and nothing can follow it."""
        return self._position.is_complete

    def may_end(self) -> bool:
        self._raise_if_failed()
        return self._position.is_accepting

    def fork(self) -> "Grammar":
        self._matcher.is_shared = True  # Whichever goes on takes a copy.
        return copy.copy(self)

    def mask(self, logits: NDArray[np.float32], end_ids: Collection[int]) -> None:
        """Forbid what cannot come next. The end tokens are allowed exactly where the output may end."""
        may_end, ends = self.may_end(), list(end_ids)
        bias = _BIAS_BY_BYTE.take(np.frombuffer(self._position.mask, np.uint8), axis=0).ravel()[: len(logits)]
        wants_end_token = not may_end and 0 in bias[ends]
        bias[ends] = 0 if may_end else -np.inf
        if wants_end_token and bias.max() < 0:
            raise refusal(self.process.constraint, "it demands a token that would end the reply before it is whole.")
        logits += bias

    def append(self, token_id: int) -> None:
        self._raise_if_failed()
        source = self._matcher
        if source.is_shared:
            self._matcher = _Matcher(self.process, self.process.new_number())
        self._position = self.process.advance(source.number, self._matcher.number, token_id)

    def _raise_if_failed(self) -> None:
        if self._position.failure:
            raise refusal(self.process.constraint, self._position.failure)


class GrammarCompiler:
    """Compiles constraints for one vocabulary, from any event loop.

    Each gets a short first try, beside others of its length. Only what needs longer queues for the one slow lane, so
    costly constraints hold up no usual one, and take one core at most.
    """

    def __init__(self, find_loader: Callable[[], VocabularyLoader], *, is_follower: bool = False) -> None:
        self._server = ForkServer(find_loader)
        self._is_follower = is_follower
        self._short, self._long, self._slow = (ThreadPoolExecutor(1, "openllm-grammar") for _ in range(3))
        self._lock = threading.Lock()
        self._kept: dict[tuple[Constraint, bytes], tuple[Grammar, int]] = {}
        """The most recently used come last. Each has the count of its reuses."""

    @classmethod
    def from_json(
        cls, tokenizer_json: Callable[[], str] | None, vocab_size: int, *, is_follower: bool = False
    ) -> "GrammarCompiler | None":
        if tokenizer_json is None:
            return None
        return cls(lambda: partial(Vocabulary.from_json, tokenizer_json(), vocab_size), is_follower=is_follower)

    async def compile(self, constraint: Constraint, salt: bytes = b"") -> Grammar:
        """Cancelling it ends the work. Only requests with the same salt share what was compiled."""
        if grammar := self._reuse(constraint, salt):
            return grammar
        cancelled = threading.Event()
        attempt = partial(self._compile, constraint, salt, cancelled)
        first = self._short if len(constraint.source) <= _SHORT_SOURCE_LENGTH else self._long
        try:
            return await asyncio.wrap_future(first.submit(attempt, _FIRST_TRY_SECONDS))
        except OverLimitError:
            return await asyncio.wrap_future(self._slow.submit(attempt, COMPILE_SECONDS))
        finally:
            cancelled.set()

    def close(self) -> None:
        self._server.close()
        with self._lock:
            self._kept.clear()

    def _compile(self, constraint: Constraint, salt: bytes, cancelled: threading.Event, seconds: float) -> Grammar:
        if grammar := self._reuse(constraint, salt):  # A request that was ahead in the lane has compiled it.
            return grammar
        root = Grammar(MatcherProcess(self._server, Compile(constraint, seconds, self._is_follower), cancelled))
        with self._lock:
            self._kept[constraint, salt] = root, 0
            if len(self._kept) > _NUM_KEPT:
                del self._kept[next(iter(self._kept))]
            return root.fork()

    def _reuse(self, constraint: Constraint, salt: bytes) -> Grammar | None:
        with self._lock:
            self._kept = {key: kept for key, kept in self._kept.items() if kept[0].process.is_reusable}
            root, num_reuses = self._kept.pop((constraint, salt), (None, 0))
            if root is None or num_reuses == _MAX_REUSES:
                return None
            self._kept[constraint, salt] = root, num_reuses + 1
            return root.fork()


async def compile_constraint(
    compiler: GrammarCompiler | None, constraint: Constraint | None, salt: bytes = b""
) -> Grammar | None:
    if constraint is None:
        return None
    if compiler is None:
        raise UnsupportedError("Structured output needs the model's tokenizer.json.", param="response_format")
    return await compiler.compile(constraint, salt)
