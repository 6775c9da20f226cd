"""The order in which sequences get to run."""

from collections import OrderedDict, deque

from openllm.engine.sequence import Sequence


class WaitingQueue:
    """Requests take turns, one sequence each, so that one with many choices does not hold up the rest."""

    def __init__(self) -> None:
        self._groups: OrderedDict[int, deque[Sequence]] = OrderedDict()
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def add(self, sequence: Sequence, *, first: bool = False) -> None:
        group = self._groups.setdefault(sequence.group, deque())
        if first:
            group.appendleft(sequence)
            self._groups.move_to_end(sequence.group, last=False)
        else:
            group.append(sequence)
        self._length += 1

    def peek(self) -> Sequence:
        return next(iter(self._groups.values()))[0]

    def pop(self) -> Sequence:
        sequence = self.peek()
        self._groups.move_to_end(sequence.group)
        self.remove(sequence)
        return sequence

    def remove(self, sequence: Sequence) -> None:
        group = self._groups[sequence.group]
        group.remove(sequence)
        if not group:
            del self._groups[sequence.group]
        self._length -= 1
