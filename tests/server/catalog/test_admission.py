"""The policy alone, on a simulated clock."""

import heapq
import itertools
import math
import random

import attrs
import pytest

from openllm.server.catalog.admission import Admission, Ticket

MAX_WAIT = 10.0
LONGEST_RUN, LONGEST_LOAD, LONGEST_UNLOAD = 8.0, 3.0, 1.0


@attrs.frozen(eq=False)
class Model:
    name: str
    memory: int = 1
    keep_alive: float = 60.0


class World:
    """Carries plans out after random delays, and holds each to the promises, by its own books."""

    def __init__(self, rng):
        self.rng = rng
        self.models = [Model(str(n), rng.randint(1, 8), rng.choice([0, 5, 60, -1])) for n in range(rng.randint(2, 6))]
        self.budget = rng.randint(max(model.memory for model in self.models), 16)
        self.admission = Admission(self.budget, MAX_WAIT)
        self.now, self.wake_time = 0.0, math.inf
        self.events, self.numbers = [], itertools.count()
        self.phases, self.running, self.waiting = {}, set(), set()
        self.waits, self.num_loads = [], 0

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.events, (self.now + self.rng.uniform(0, seconds), next(self.numbers), action, arguments))

    def run(self):
        while self.events or self.wake_time < math.inf:
            if not self.events or self.wake_time <= self.events[0][0]:
                self.now = self.wake_time
            else:
                self.now, _, action, arguments = heapq.heappop(self.events)
                action(*arguments)
            self.carry_out(self.admission.plan(self.now))

    def carry_out(self, plan):
        for ticket in plan.admitted:
            assert self.phases[ticket.model] == "loaded"
            self.running.add(ticket)
            self.answer(ticket)
            self.after(LONGEST_RUN, self.leave, ticket)
        for model in plan.unloads:
            assert self.phases[model] == "loaded"
            assert model not in {ticket.model for ticket in self.running}
            self.phases[model] = "unloading"
            self.after(LONGEST_UNLOAD, self.end_unload, model)
        for model in plan.loads:
            assert model not in self.phases and model in {ticket.model for ticket in self.waiting}
            self.phases[model] = "loading"
            self.num_loads += 1
            self.after(LONGEST_LOAD, self.end_load, model)
        assert sum(model.memory for model in self.phases) <= self.budget
        assert plan.next_time > self.now
        self.wake_time = plan.next_time

    def ask(self, model):
        ticket = Ticket(model, self.now, self.rng.choice([None] * 20 + [0, 30, -1]))
        self.waiting.add(ticket)
        self.admission.ask(ticket)
        if self.rng.random() < 0.05:
            self.after(2 * MAX_WAIT, self.leave, ticket)

    def answer(self, ticket):
        self.waiting.remove(ticket)
        self.waits.append(self.now - ticket.since)

    def leave(self, ticket):
        self.waiting.discard(ticket)
        self.running.discard(ticket)
        self.admission.leave(ticket, self.now)

    def end_load(self, model):
        if self.rng.random() < 0.1:
            del self.phases[model]
            for ticket in self.admission.failed(model):
                assert ticket.model is model
                self.answer(ticket)
        else:
            self.phases[model] = "loaded"
            self.admission.loaded(model, self.now)

    def end_unload(self, model):
        del self.phases[model]
        self.admission.unloaded(model)


@pytest.mark.parametrize("seed", range(60))
def test_under_any_traffic_the_budget_holds_and_every_wait_is_bounded(seed):
    world = World(rng := random.Random(seed))
    weights = [rng.choice([1, 1, 30]) for _ in world.models]  # Some are never idle by themselves.
    for model in rng.choices(world.models, weights, k=rng.choice([100, 1000])):
        world.after(500, world.ask, model)
    for model in rng.choices(world.models, k=5):
        world.after(500, world.admission.stop, model)
    world.run()
    assert not world.waiting and not world.running
    assert world.num_loads
    assert max(world.waits) <= MAX_WAIT + len(world.models) * (LONGEST_RUN + LONGEST_UNLOAD + LONGEST_LOAD)
    assert all(resident.keep_alive < 0 for resident in world.admission.residents.values())


def with_loaded(budget, *models):
    admission = Admission(budget, MAX_WAIT)
    for time, model in enumerate(models):
        admission.loaded(model, time)
    admission.plan(len(models))
    return admission


def ask(admission, model, now, keep_alive=None):
    admission.ask(ticket := Ticket(model, now, keep_alive))
    return ticket, admission.plan(now)


def test_only_as_many_idle_models_leave_as_must_and_those_that_asked_to_stay_go_last():
    kept, tiny, old, new = Model("kept", 4, -1), Model("tiny", 1), Model("old", 4), Model("new", 4)
    assert [*ask(with_loaded(13, kept, tiny, old, new), Model("next", 4), 5)[1].unloads] == [old]
    assert [*ask(with_loaded(13, kept, tiny, old, new), Model("next", 12), 5)[1].unloads] == [old, new, kept]


def test_a_busy_model_admits_until_the_bound_then_finishes_and_leaves():
    busy, other, wanted = Model("busy"), Model("other"), Model("wanted")
    admission = with_loaded(2, busy, other)
    first, _ = ask(admission, busy, 3)
    ask(admission, other, 3)
    waiter, plan = ask(admission, wanted, 4)
    assert (plan.loads, plan.unloads, plan.next_time) == ([], {}, 4 + MAX_WAIT)
    second, plan = ask(admission, busy, 13.9)
    assert plan.admitted == [second]
    assert ask(admission, busy, 14)[1].admitted == []
    bystander, plan = ask(admission, other, 14)
    assert plan.admitted == [bystander]
    admission.leave(first, 15)
    assert not admission.plan(15).unloads
    admission.leave(second, 16)
    assert [*admission.plan(16).unloads] == [busy]
    admission.unloaded(busy)
    assert admission.plan(17).loads == [wanted]
    admission.loaded(wanted, 18)
    assert admission.plan(18).admitted == [waiter]


def test_a_model_admits_again_when_the_request_for_its_room_hangs_up():
    admission = with_loaded(1, busy := Model("busy"))
    ask(admission, busy, 1)
    waiter, _ = ask(admission, Model("wanted"), 2)
    held, plan = ask(admission, busy, 20)
    assert plan.admitted == []
    admission.leave(waiter, 21)
    assert admission.plan(21).admitted == [held]


def test_a_small_model_passes_a_large_one_only_until_that_is_overdue():
    admission, small = with_loaded(10, busy := Model("busy", 6)), Model("small", 2)
    ask(admission, busy, 1)
    ask(admission, Model("large", 10), 2)
    assert ask(admission, small, 3)[1].loads == [small]
    assert ask(admission, Model("late", 2), 12)[1].loads == []


@pytest.mark.parametrize(("keep_alive", "expiry"), [(None, 70), (5, 15), (-1, math.inf)])
def test_the_keep_alive_counts_from_the_last_request(keep_alive, expiry):
    admission = with_loaded(1, model := Model("a"))
    ticket, plan = ask(admission, model, 1, keep_alive)
    assert plan.next_time == math.inf
    admission.leave(ticket, 10)
    assert admission.plan(10).next_time == expiry
    assert bool(admission.plan(min(expiry, 1e9)).unloads) == (expiry < math.inf)
