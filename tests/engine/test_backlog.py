"""A request whose choices are costly to sample takes turns, on a clock that the test moves."""

import asyncio
import random
from types import SimpleNamespace

import numpy as np
import pytest

from openllm.engine.backlog import STEP_SECONDS, Backlog
from openllm.engine.job import Job
from openllm.engine.sampling import stages
from openllm.engine.stream import Mailbox, Stream
from openllm_core.backend import Event
from tests.engine.test_scheduling import check_accounting, check_result, random_job, text
from tests.support.backends import outputs_of
from tests.support.toy_engine import ToyRunner, run_to_end, toy_engine, toy_job


class Clock:
    def __init__(self, engine):
        self.now = 0.0
        engine._backlog = Backlog(lambda: self.now)

    def charge(self, job, seconds):
        """Each use of the job's logits takes this long."""

        def slowed(consume):
            def slow(*arguments):
                self.now += seconds
                return consume(*arguments)

            return slow

        for stage in job._stages:
            stage.consume = slowed(stage.consume)
        return job


@pytest.mark.parametrize(("num_requests", "n"), [(1, 63), (63, 1), (7, 9)])
def test_a_cheap_stream_gets_a_token_in_every_step_and_no_step_is_long(num_requests, n):
    engine, cost = toy_engine(), 0.1
    clock = Clock(engine)
    stream = clock.charge(toy_job(text(5), max_new_tokens=10_000), 0.0001)
    engine.add(stream)
    engine.step()
    costly = [clock.charge(toy_job(text(3, seed), n=n, max_new_tokens=3), cost) for seed in range(num_requests)]
    events = {job: [] for job in [stream, *costly]}
    for job in costly:
        engine.add(job)
    while not all(job.is_done for job in costly):
        began, outcomes = clock.now, engine.step()
        assert clock.now - began <= STEP_SECONDS + 2 * cost
        assert any(job is stream and new for job, new, _ in outcomes)
        for job, new, _ in outcomes:
            events[job] += new
    for job in costly:
        check_result(job, events[job], set())


def test_a_new_request_does_not_wait_for_the_costly_one():
    engine = toy_engine()
    clock = Clock(engine)
    engine.add(clock.charge(toy_job(text(3), n=63, max_new_tokens=50), 0.05))
    for _ in range(5):
        engine.step()
    engine.add(newcomer := toy_job(text(3, 1), max_new_tokens=1))
    engine.step()
    assert newcomer.is_done


@pytest.mark.parametrize("seed", range(60))
def test_waiting_changes_no_output_under_preemption_guesses_and_stops(seed):
    rng = random.Random(seed)
    runner, draft = ToyRunner(), rng.choice([None, ToyRunner(strict=False)])
    engine = toy_engine(runner, num_blocks=rng.choice([8, 12, 200]), prompt_lookup=True, draft=draft)
    clock, run = Clock(engine), runner.run
    last = []

    def run_over_old_logits(chunks):
        for logits in last:
            logits.fill(0)
        last[:] = [run(chunks)]
        return last[0]

    runner.run = run_over_old_logits
    jobs = [clock.charge(random_job(rng), rng.choice([0, 0.05, 1])) for _ in range(8)]
    events, stopped = {job: [] for job in jobs}, {job: set() for job in jobs}
    for job in jobs:
        engine.add(job)
    while not engine.is_idle:
        outcomes = engine.step()
        assert outcomes, "no progress"
        for job, new, error in outcomes:
            assert error is None
            events[job] += new
        if rng.random() < 0.02:
            job, index = rng.choice(jobs), rng.choice([None, 0, 1])
            stopped[job].add(index)
            engine.stop(job, index)
        check_accounting(engine.scheduler, 64)
    assert (engine.scheduler.pool.num_used, runner.live) == (0, set())
    for job in jobs:
        check_result(job, events[job], stopped[job])


def test_guesses_are_given_up_where_each_token_of_a_constraint_is_slow(monkeypatch):
    class SlowGrammar:
        is_complete = False

        def fork(self):
            return self

        def mask(self, logits, end_ids):
            pass

        def append(self, token_id):
            clock.now += 0.2

    def most_in_a_step(grammar):
        engine = toy_engine(ToyRunner(pull=50), prompt_lookup=True)
        job = toy_job(list(range(12)) * 3, max_new_tokens=40, temperature=0)
        [events] = run_to_end(engine, Job(job.request, grammar=grammar))
        assert outputs_of(events) == [(list(range(12)) * 4)[:40]]
        return max(len(event.token_ids) for event in events)

    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(stages, "time", clock)
    assert most_in_a_step(SlowGrammar()) == 1 < most_in_a_step(None)


def test_a_beam_has_few_candidates_however_many_tokens_end_it():
    job = toy_job(text(4), num_beams=2, stop_token_ids=range(9))
    beam = next(iter(job.stage.sequences))
    job.stage.consume(beam, np.arange(12, 0, -1, dtype=np.float32)[None], [])
    assert [extension.token_id for extension in job.stage._extensions] == [0, 1, 9, 10]


def test_a_reader_that_is_far_behind_lets_other_tasks_run(monkeypatch):
    async def main():
        mailbox, other = Mailbox(), asyncio.create_task(asyncio.sleep(0))
        mailbox.items.extend(Event(index=0, token_ids=[0]) for _ in range(100))
        async for _ in Stream(mailbox, 1, lambda index: None, None):
            clock.now += 0.004
            if other.done() or not mailbox.items:
                break
        return len(mailbox.items)

    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr("openllm.engine.stream.time", clock)
    assert asyncio.run(main()) > 80
