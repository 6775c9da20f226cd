"""Models that take turns at the cores: real threads, and a clock that only their steps move."""

import random
import threading
from types import SimpleNamespace

import pytest

from openllm.engine.pacing import Pacer
from openllm.turns import SLICE_SECONDS, Cores, Turn
from tests.support.server import eventually


@pytest.mark.parametrize("seed", range(10))
def test_busy_models_get_equal_time_whatever_their_steps_and_their_past(seed):
    rng, world = random.Random(seed), SimpleNamespace(now=0.0, inside=0, most_inside=0)
    cores = Cores(lambda: world.now)
    steps = [rng.choice([0.001, 0.02, 0.3]) for _ in range(rng.randint(2, 4))]
    turns, used = [Turn(cores) for _ in steps], [0.0] * len(steps)
    turns[0].take()
    world.now = 1000.0  # Alone for long, which is no debt to those that come later.
    turns[0].give_up()
    (gate := Turn(cores)).take()

    def work(index):
        while turns[index].take() or world.now < 1003:
            world.inside += 1
            world.most_inside = max(world.most_inside, world.inside)
            threading.Event().wait(1e-6)  # Lets another thread in, if it can.
            world.now += steps[index]
            used[index] += steps[index]
            world.inside -= 1
        turns[index].give_up()

    threads = [threading.Thread(target=work, args=[index]) for index in range(len(steps))]
    for thread in threads:
        thread.start()
    eventually(lambda: len(cores._waiting) == len(steps))
    gate.give_up()
    for thread in threads:
        thread.join()
    assert world.most_inside == 1
    assert max(used) - min(used) <= max(steps) + SLICE_SECONDS + 1e-6


def test_a_lone_prompt_is_read_in_shorter_steps_while_another_model_waits():
    pacer = Pacer()
    pacer.observe(200, 1.0)
    assert pacer.prefill_budget(0) == 400
    pacer.is_awaited = True
    assert pacer.prefill_budget(0) == 64
