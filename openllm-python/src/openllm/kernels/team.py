"""Threads that work through one kernel together.

Every member runs the whole kernel. Its parallel phases are loops of the form

    for task in share(seat, num_tasks): ...

in which tasks go to whoever asks first, and which end when all of them are done. Nobody waits for a member that
holds no task, so one that wakes late, or shares its core with another process, only does less of the work.
Between kernels the members sleep.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from openllm.kernels.jit import call_llvm, intrinsic, kernel
from openllm.kernels.pointers import Pointer, pointer
from openllm.kernels.processor import IS_ARM, IS_X86

Board: TypeAlias = NDArray[np.int64]
"""The counters of one kernel run. Each row has cache lines of its own: a shared row, then one for each member."""

Seat: TypeAlias = tuple[Pointer, int, int]
"""The board, the member, and the team's size."""
SEAT = types.Tuple((types.CPointer(types.int64), types.int64, types.int64))

_ROW = 16
# Tasks are numbered through all the phases of a run.
_DONE = 0
_CLAIMED, _PHASE_START = 0, _ROW // 2
# About 0.1 ms. A longer wait means that a member lost its core; napping lets the system give it ours.
_SPINS_BEFORE_NAP = 4000
_FULL_SYSTEM = 15


class Team:
    """The calling thread and `size - 1` others. A kernel's first two parameters are the board and the member."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._inboxes: list[SimpleQueue[Any]] = [SimpleQueue() for _ in range(size - 1)]
        for member, inbox in enumerate(self._inboxes, start=1):
            threading.Thread(target=_serve, args=(member, inbox), name=f"openllm-team-{member}", daemon=True).start()
            weakref.finalize(self, inbox.put, None)

    def run(self, function: Callable[..., None], *arguments: Any) -> None:
        board = np.zeros((1 + self.size, _ROW), np.int64)
        for inbox in self._inboxes:
            inbox.put((function, board, arguments))
        function(board, 0, *arguments)


_shared: dict[int, Team] | None = None


def share_teams() -> None:
    """Have the models that this process loads from now on use the same threads. They should take turns."""
    global _shared
    _shared = _shared or {}


def team_of(size: int) -> Team:
    if _shared is None:
        return Team(size)
    return _shared.get(size) or _shared.setdefault(size, Team(size))


def _serve(member: int, inbox: "SimpleQueue[Any]") -> None:
    while job := inbox.get():
        function, board, arguments = job
        function(board, member, *arguments)
        del job, arguments  # A sleeping member must not keep a closed model's memory alive.


@intrinsic
def _read(_: Any, counter: Any) -> Any:
    return types.int64(counter), lambda context, b, signature, args: b.load_atomic(args[0], "acquire", 8)


@intrinsic
def _increase(_: Any, counter: Any, amount: Any) -> Any:
    return types.int64(counter, types.int64), lambda context, b, signature, args: b.atomic_rmw("add", *args, "acq_rel")


@intrinsic
def _exchange(_: Any, counter: Any, expected: Any, new: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(*arguments, "acq_rel", "acquire"), 1)

    return types.boolean(counter, types.int64, types.int64), emit


@intrinsic
def _pause(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:  # Most cores take `yield` for a no-op, while an instruction barrier waits as `pause` does.
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(_FULL_SYSTEM))

    return types.void(), emit


@intrinsic
def _nap(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        name, duration = ("Sleep", 0) if sys.platform == "win32" else ("usleep", 20)
        call_llvm(builder, name, ir.IntType(32), ir.IntType(32)(duration))

    return types.void(), emit


@kernel
def take_seat(board: Board, member: int) -> Seat:
    return pointer(board, np.int64), member, len(board) - 1


@kernel
def share(seat: Seat, num_tasks: int) -> Iterator[int]:
    """Yield this member's tasks of one phase, and end once the whole phase is done.

    Each member has a portion, which streams well from memory. When that is gone, it helps with the others'.
    """
    board, member, team_size = seat
    own = board + (1 + member) * _ROW
    start, num_done = own[_PHASE_START], 0
    for turn in range(member, member + team_size):
        owner = turn % team_size
        claimed = board + ((1 + owner) * _ROW + _CLAIMED)
        low, high = start + owner * num_tasks // team_size, start + (owner + 1) * num_tasks // team_size
        seen = _read(claimed)
        while max(seen, low) < high:
            first = max(seen, low)
            count = (high - first + 1) // 2  # Runs shrink towards the end, so that members finish together.
            if _exchange(claimed, seen, first + count):
                for task in range(first, first + count):
                    yield task - start
                num_done += count
            seen = _read(claimed)
    if num_done:
        _increase(board + _DONE, num_done)
    _wait_until(board + _DONE, start + num_tasks)
    own[_PHASE_START] = start + num_tasks


@kernel
def _wait_until(counter: Pointer, value: int) -> None:
    spins = 0
    while _read(counter) < value:
        spins += 1
        if spins < _SPINS_BEFORE_NAP:
            _pause()
        else:
            _nap()
