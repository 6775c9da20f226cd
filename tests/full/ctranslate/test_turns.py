"""Requests take turns at the lanes."""

from openllm.backends.ctranslate.choice import Choice
from openllm.backends.ctranslate.model import NUM_LANES
from openllm.backends.ctranslate.waiting_room import WaitingRoom
from openllm.engine.sampling.continuation import Continuation
from openllm.engine.stream import Mailbox
from tests.support.backends import request


def enter(room, **fields):
    asked, mailbox = request([5, 6, 7], **fields), Mailbox()
    root = Continuation(asked.config, [5, 6, 7])
    choices = [Choice(asked, index, root, mailbox, 100) for index in range(asked.config.n)]
    room.enter(choices)
    return choices


def test_a_wide_request_leaves_a_lane_for_a_newcomer():
    room = WaitingRoom(64, 64)
    wide = enter(room, n=63, temperature=1, logprobs=0)
    assert [room.next_batch() for _ in range(NUM_LANES - 1)] == [[choice] for choice in wide[: NUM_LANES - 1]]
    assert room._in_turn(room.waiting) == []
    chat = enter(room)
    assert room.next_batch() == chat
    room.leave(wide[0])
    assert room.next_batch() == [wide[NUM_LANES - 1]]


def test_a_freed_lane_goes_to_the_request_that_has_waited_longest():
    room = WaitingRoom(64, 64)
    wides = [enter(room, n=8, temperature=1, logprobs=0) for _ in range(NUM_LANES)]
    chat = enter(room, logprobs=0)
    assert [room.next_batch() for _ in wides] == [wide[:1] for wide in wides]
    room.leave(wides[0][0])
    assert room.next_batch() == chat
