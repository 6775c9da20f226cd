"""The fork server and the matchers' processes, seen from outside. Each ends when its socket closes."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from openllm.engine.constraints.messages import (
    MEMORY_BYTES,
    TOKEN_SECONDS,
    Advance,
    Compile,
    Compiled,
    ConstraintError,
    Position,
    no_room,
    refusal,
)
from openllm.engine.constraints.vocabulary import Vocabulary
from openllm.forks import finalize
from openllm_core.exceptions import GenerationError, OpenLLMException, UnsupportedError

VocabularyLoader = Callable[[], Vocabulary]
"""It is pickled, and called in the fork server."""

_POLL_SECONDS = 0.05
_EXIT_SECONDS = 1
_PROGRAM = """
import importlib.util, sys
sys.modules["openllm"] = importlib.util.module_from_spec(importlib.util.find_spec("openllm"))
from openllm.engine.constraints.forkserver import main
main(int(sys.argv[1]))
"""
"""It skips the package's `__init__`, whose imports would double the wait for a first constraint."""


class ForkServer:
    """It starts when it is first needed, and again if it has been killed."""

    def __init__(self, find_loader: Callable[[], VocabularyLoader]) -> None:
        self._find_loader = find_loader
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self._process: subprocess.Popen[bytes] | None = None
        self._stop: Callable[[], object] = lambda: None
        self._refusal: OpenLLMException | None = None

    def fork(self) -> Connection:
        with self._lock:
            if self._refusal:
                raise self._refusal.with_traceback(None)
            try:
                if self._control is None or self._process is None or self._process.poll() is not None:
                    self._stop()
                    self._control = None  # until the new one has its vocabulary
                    self._control = self._start()
                near_end, far_end = _socket_pair()
                with near_end, far_end:
                    socket.send_fds(self._control, [b"."], [far_end.fileno()])
                    return Connection(near_end.detach())
            except (EOFError, ConnectionError):
                self._stop()
                raise GenerationError("The process that compiles constraints has ended: see the log.") from None
            except OSError as error:  # It is out of files or processes, and those that run must go on.
                raise no_room(error) from None

    def close(self) -> None:
        with self._lock:
            self._refusal = GenerationError("The model has been closed.")
            self._stop()

    def _start(self) -> socket.socket:
        loader = self._find_loader()
        control, far_end = _socket_pair()
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(far_end.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
                process_group=0,  # out of a Ctrl-C's reach
            )
        self._stop = finalize(self, partial(_stop, self._process, control))
        with Connection(os.dup(control.fileno())) as server:
            server.send(loader)
            refused: UnsupportedError | None = server.recv()
        if refused:
            self._refusal = refused
            self._stop()
            raise refused
        return control


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    pair = socket.socketpair()
    for end in pair:
        end.setblocking(True)  # whatever default timeout the program has set
    return pair


def _stop(process: subprocess.Popen[bytes], control: socket.socket) -> None:
    control.close()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_EXIT_SECONDS)
    process.kill()
    process.wait()


class OverLimitError(ConstraintError):
    """A limit has ended the process."""


class MatcherProcess:
    """One constraint's process. Its methods may be called from any thread."""

    def __init__(self, server: ForkServer, order: Compile, cancelled: threading.Event) -> None:
        """Compile, or raise."""
        self.constraint = order.constraint
        self._server = server  # whose end would be this one's too
        self._channel = server.fork()
        self._lock = threading.Lock()
        self._numbers = itertools.count(1)
        self._unused: list[int] = []
        self._death: str | None = None
        try:
            self.compiled: Compiled = self._ask(order, order.seconds, "to compile", cancelled)
        except BaseException:
            self._channel.close()
            raise
        self._is_spent = self.compiled.position.is_large

    @property
    def is_reusable(self) -> bool:
        """Whether to give it further requests. Its matchers share a lexer, which one failure may have spoilt."""
        if self._is_spent:
            return False
        if not self._lock.acquire(blocking=False):
            return True
        try:
            return not self._channel.poll()  # Unasked, it has nothing to tell but its death.
        finally:
            self._lock.release()

    def new_number(self) -> int:
        return next(self._numbers)

    def release(self, number: int) -> None:
        """It takes no lock, so a finalizer may call it."""
        self._unused.append(number)

    def advance(self, source: int, target: int, token_id: int) -> Position:
        with self._lock:
            unused = [self._unused.pop() for _ in range(len(self._unused))]
            try:
                position: Position = self._ask(Advance(source, target, token_id, unused), TOKEN_SECONDS, "for a token")
            except ConstraintError:
                self._is_spent = True
                raise
        self._is_spent |= position.is_large or position.failure is not None
        return position

    def _ask(self, order: object, seconds: float, purpose: str, cancelled: threading.Event | None = None) -> Any:
        began = time.monotonic()
        if self._death is None:
            try:
                self._channel.send(order)
                while cancelled and not self._channel.poll(_POLL_SECONDS):
                    if cancelled.is_set():
                        raise CancelledError
                answer = self._channel.recv()
            except (EOFError, OSError):
                self._death = _cause_of_death(time.monotonic() - began, seconds, purpose)
            else:
                if isinstance(answer, OpenLLMException):
                    raise answer
                return answer
        raise OverLimitError(*refusal(self.constraint, self._death).args)


def _cause_of_death(waited: float, seconds: float, purpose: str) -> str:
    if waited > 0.9 * seconds:  # The timer counts in ticks.
        return f"it takes more than {seconds:g} s {purpose}. Make it smaller, or less ambiguous."
    return f"it nests too deeply, or needs more than {MEMORY_BYTES // 2**20} MiB. Make it smaller."
