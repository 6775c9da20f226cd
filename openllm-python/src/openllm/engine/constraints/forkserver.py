"""The process that holds a vocabulary, and forks a process for each constraint.

A constraint can make llguidance overflow its stack, fill the memory or run for hours, while it compiles or at any
later token, and a native call cannot be stopped. So each runs where only that constraint is lost.
"""

import contextlib
import gc
import os
import resource
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from openllm.engine.constraints.matchers import Matchers
from openllm.engine.constraints.messages import (
    COMPILE_SECONDS,
    MEMORY_BYTES,
    TOKEN_SECONDS,
    Compile,
    ConstraintError,
    no_room,
    one_line,
)
from openllm.engine.constraints.vocabulary import Vocabulary
from openllm_core.exceptions import GenerationError, OpenLLMException, UnsupportedError

_STACK_BYTES = 64 * 2**20
_FOLLOWER_STACK_BYTES = 2**20
"""Half of the least that a thread has on Linux, so that what passes here fits the other program's stack."""
_MAX_FRAMES = 50_000
_BACKGROUND_NICENESS = 10


def main(descriptor: int) -> NoReturn:
    """The descriptor is a socket to the caller."""
    with contextlib.suppress(EOFError, ConnectionError):  # The caller has gone.
        _run_server(socket.socket(fileno=descriptor))
    os._exit(0)  # The caller waits, and freeing a vocabulary piece by piece takes long.


def _run_server(control: socket.socket) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A server that is told to stop still finishes its requests.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Children then leave no zombies.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with Connection(os.dup(control.fileno())) as caller:
        try:
            vocabulary = caller.recv()()
        except (ValueError, OpenLLMException) as error:
            message = f"This model's tokenizer does not allow structured output: {one_line(str(error))}"
            caller.send(UnsupportedError(message, param="response_format"))
            return
        caller.send(None)
    gc.freeze()  # A collection in a child would copy every page that it looks at.
    try:
        while descriptors := socket.recv_fds(control, 1, 1)[1]:
            with Connection(descriptors[0]) as channel:
                _fork(vocabulary, channel, control)
    finally:
        os.killpg(os.getpid(), signal.SIGHUP)
        with contextlib.suppress(ChildProcessError):
            os.wait()  # for all of them, since SIGCHLD is ignored


def _fork(vocabulary: Vocabulary, channel: Connection, control: socket.socket) -> None:
    try:
        is_child = os.fork() == 0
    except OSError as error:
        with contextlib.suppress(OSError):
            channel.send(no_room(error))
        return
    if is_child:
        try:
            control.close()
            _run_child(vocabulary, channel)
        finally:
            os._exit(0)


def _run_child(vocabulary: Vocabulary, channel: Connection) -> None:
    """Return when the caller hangs up, whatever the work on the other thread is doing."""
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    order: Compile = channel.recv()
    stack_bytes = _FOLLOWER_STACK_BYTES if order.is_follower else _STACK_BYTES
    _confine(MEMORY_BYTES + 2 * stack_bytes)
    sys.setrecursionlimit(_MAX_FRAMES)
    threading.stack_size(stack_bytes)
    threading.Thread(target=_serve, args=(Matchers(vocabulary, order), order.seconds, channel)).start()
    hang_up = select.poll()
    hang_up.register(channel, select.POLLHUP)
    hang_up.poll()


def _confine(num_bytes: int) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # A panic's message may quote the request.
    if sys.platform == "linux":
        held = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
        with contextlib.suppress(ValueError):  # The limit is lower already.
            resource.setrlimit(resource.RLIMIT_DATA, (held + num_bytes,) * 2)
        with contextlib.suppress(OSError):  # If many together fill the memory, the kernel ends these and not the model.
            Path("/proc/self/oom_score_adj").write_text("1000")


def _serve(matchers: Matchers, seconds: float, channel: Connection) -> NoReturn:
    """The timer's signal ends the process, even inside a native call."""
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        with ThreadPoolExecutor(1, initializer=_yield_to_the_model if seconds >= COMPILE_SECONDS else None) as thread:
            compiling = thread.submit(matchers.compile)
        answer = _outcome(compiling.result)
        while True:
            signal.setitimer(signal.ITIMER_PROF, TOKEN_SECONDS)  # first, so that the last timer ends no answered work
            channel.send(answer)
            answer = _outcome(partial(matchers.advance, channel.recv()))
    finally:
        os._exit(0)


def _outcome(work: Callable[[], object]) -> object:
    try:
        return work()
    except ConstraintError as refusal:
        return refusal
    except MemoryError:
        raise
    except Exception as error:
        return GenerationError(f"The constraint has met an internal error: {one_line(repr(error))}")


def _yield_to_the_model() -> None:
    """On Linux this holds for one thread, so the masks, for which the model waits, keep their priority."""
    if sys.platform == "linux":
        os.nice(_BACKGROUND_NICENESS)
