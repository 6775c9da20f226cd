"""The team's phases, and the count of cores that sizes it."""

import threading

import numpy as np
import pytest

from openllm.kernels.jit import entry_point
from openllm.kernels.team import Team, share, take_seat


@entry_point
def running_sums(board, member, rows):
    """Each phase reads all that the one before wrote, and adds to cells that a task done twice would spoil."""
    seat = take_seat(board, member)
    for phase in range(1, len(rows)):
        for task in share(seat, phase % rows.shape[1]):
            rows[phase, task] += rows[phase - 1].sum() % 1009 + task + 1


def sums_by(team):
    rows = np.zeros((400, 37), np.int64)
    team.run(running_sums, rows)
    return rows


@pytest.mark.parametrize("size", [2, 9])
def test_every_task_is_done_once_and_before_the_next_phase(size):
    expected, team = sums_by(Team(1)), Team(size)
    assert np.count_nonzero(expected) == sum(phase % 37 for phase in range(400))
    for _ in range(50):
        np.testing.assert_array_equal(sums_by(team), expected)


def test_a_member_that_never_comes_holds_nobody_up():
    team, release = Team(2), threading.Event()
    team.run(lambda board, member: member and release.wait())
    np.testing.assert_array_equal(sums_by(team), sums_by(Team(1)))
    release.set()


def test_the_threads_end_with_the_team():
    before = set(threading.enumerate())
    team = Team(3)
    members = set(threading.enumerate()) - before
    del team
    for member in members:
        member.join(60)
    assert [member.is_alive() for member in members] == [False, False]
