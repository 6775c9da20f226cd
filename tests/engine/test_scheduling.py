"""The scheduler and the block pool, driven through the engine with a toy model."""

import random
import subprocess
import sys
from collections import Counter, defaultdict

import pytest

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.cache import Cache
from openllm.engine.cache.needs import blocks_needed, tokens_that_fit, with_draft
from openllm.engine.pacing import Pacer, token_cost
from openllm.engine.sampling.sampler import logprobs_at
from openllm.engine.scheduler import MAX_SCORED_ROWS, Scheduler, cost_of
from openllm.engine.sequence import FREED, Sequence
from openllm.runners.step import BLOCK_SIZE, CacheNeeds
from tests.support.backends import outputs_of
from tests.support.toy_engine import (
    VOCAB_SIZE,
    ToyRunner,
    run_to_end,
    sample_without_engine,
    toy_engine,
    toy_job,
    toy_logits,
)


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=length)


def random_job(rng):
    prompt = text(rng.choice([0, 16, 40, 64]), seed=rng.randrange(2)) + text(rng.randint(1, 30), seed=rng.randrange(4))
    fields = {"max_new_tokens": rng.randint(1, 34), "seed": rng.randrange(3), "temperature": rng.choice([0, 0.5, 1])}
    fields |= rng.choice([{}, {}, {"n": 3}, {"num_beams": 3, "n": 2}, {"repetition_penalty": 1.2}])
    fields |= rng.choice([{}, {}, {"eos_token_id": 5}, {"prompt_logprobs": 1}])
    return toy_job(
        prompt,
        rng.choice([None, None, "a", "b"]),
        paged=rng.random() < 0.9,
        marks=[rng.randrange(len(prompt))],
        marked_token=prompt[0],
        **fields,
    )


def check_accounting(scheduler, max_num_seqs):
    holders = Counter(block for sequence in scheduler.running for table in sequence.tables for block in table)
    for sequence in scheduler.running:
        own = [*sequence.state.next_blocks, *sequence.state.recent] if sequence.state else []
        holders.update([*own, *sequence.snapshot, *sequence.loaded])
        assert not scheduler.pool._keys.keys() & own, "a published block would be written"
    del holders[FREED]
    pool = scheduler.pool
    assert {block for block in range(pool.num_touched) if pool.is_used(block)} == holders.keys()
    assert pool.num_used == len(holders)
    assert pool.num_touched <= pool.num_blocks
    assert len(scheduler.running) <= max_num_seqs
    for sequence in scheduler.running:
        for window, table in zip(pool.needs.windows, sequence.tables, strict=True):
            assert all(holders[block] == 1 for block in table[sequence.num_computed // BLOCK_SIZE :])
            assert set(table[: max(0, sequence.num_computed - window + 1) // BLOCK_SIZE] if window else ()) <= {FREED}


def check_result(job, events, stopped):
    request = job.request
    if request.config.num_beams > 1:
        expected = outputs_of(*run_to_end(toy_engine(), type(job)(request)))
    else:
        expected = [sample_without_engine(request, index) for index in range(request.config.n)]
    for index, tokens in enumerate(expected):
        own = [event for event in events if event.index == index]
        got = [token_id for event in own for token_id in event.token_ids]
        assert got == (tokens[: len(got)] if stopped & {None, index} else tokens)
        if own and request.config.prompt_logprobs:
            prompt = request.token_ids
            scores = [logprobs_at(toy_logits(prompt[:i], request.adapter), prompt[i], 1) for i in range(1, len(prompt))]
            assert [event.prompt_logprobs for event in own] == [[None, *scores]] + [None] * (len(own) - 1)


@pytest.mark.parametrize("seed", range(400))
def test_every_request_gets_its_own_tokens_whatever_happens_around_it(seed, monkeypatch):
    rng = random.Random(seed)
    windows = rng.choice([(None,), (None,), (None, 2), (None, 17, 17), (33,), (40, 5)])
    runner = ToyRunner(
        windows=windows, rope_switch=rng.choice([None, None, 48, 70]), state_blocks=rng.choice([0, 0, 1, 3])
    )
    files = rng.choice([None, {}])
    monkeypatch.setattr("openllm.engine.scheduler._LOADING_SECONDS", rng.choice([-1, 1000]))
    max_num_seqs = rng.choice([1, 2, 5, 64])
    draft = rng.choice([None, ToyRunner(strict=False, windows=rng.choice([(None,), windows, (None, 3)]))])
    one_sequence = blocks_needed(with_draft(runner.cache_needs, draft.cache_needs) if draft else runner.cache_needs, 8)
    engine = toy_engine(
        runner,
        num_blocks=one_sequence + rng.choice([0, 1, 4, 12, 200]),
        max_cached=rng.choice([None, 0, 3]),
        max_num_seqs=max_num_seqs,
        prompt_lookup=rng.random() < 0.7,
        draft=draft,
        disk=files,
    )
    engine._pacer.prefill_budget = lambda decode_work: rng.choice([4, 7, 20, 50, 512])
    arriving = [random_job(rng) for _ in range(10)]
    jobs, events, stopped = [], defaultdict(list), defaultdict(set)
    num_idle_steps = 0
    while arriving or not engine.is_idle:
        while arriving and (engine.is_idle or rng.random() < 0.4):
            jobs.append(arriving.pop())
            engine.add(jobs[-1])
        outcomes = engine.step()
        num_idle_steps = 0 if outcomes else num_idle_steps + 1
        assert num_idle_steps <= (24 if files else 0), "no progress"
        if files and rng.random() < 0.1:
            files[rng.choice(list(files))] = None
        for job, new_events, error in outcomes:
            assert error is None
            events[job] += new_events
        if rng.random() < 0.03:
            job, index = rng.choice(jobs), rng.choice([None, 0, 1])
            stopped[job].add(index)
            engine.stop(job, index)
        check_accounting(engine.scheduler, max_num_seqs)
    assert (engine.scheduler.pool.num_used, len(engine.scheduler.waiting), runner.live) == (0, 0, set())
    assert draft is None or not draft.live
    assert files is None or not engine.scheduler.cache._disk.users
    for job in jobs:
        check_result(job, events[job], stopped[job])


def test_a_full_pool_preempts_and_every_request_still_ends_rightly():
    engine = toy_engine(num_blocks=10)
    jobs = [toy_job(text(10, seed), max_new_tokens=70) for seed in range(4)]
    results = run_to_end(engine, *jobs)
    assert engine.scheduler.num_preemptions > 0
    assert [outputs_of(events) for events in results] == [[sample_without_engine(job.request, 0)] for job in jobs]
    assert {event.num_cached_tokens for events in results for event in events} == {0}


def test_a_window_holds_only_its_blocks_however_long_the_sequence():
    windows = (None, 32, 32)
    length = tokens_that_fit(CacheNeeds(windows), 106, most=10_000)
    assert length == 100 * BLOCK_SIZE
    engine = toy_engine(ToyRunner(windows=windows), num_blocks=106)
    job = toy_job(text(length - 100), max_new_tokens=100)
    assert outputs_of(*run_to_end(engine, job)) == [sample_without_engine(job.request, 0)]
    assert engine.scheduler.num_preemptions == 0


def test_a_prefix_is_shared_only_as_far_as_its_last_window_is_still_cached():
    engine = toy_engine(ToyRunner(windows=(None, 32)), num_blocks=30)
    engine._pacer.prefill_budget = lambda decode_work: 32
    run_to_end(engine, toy_job(text(321), max_new_tokens=1))
    (whole,) = run_to_end(engine, toy_job(text(321), max_new_tokens=1))
    (early,) = run_to_end(engine, toy_job(text(65), max_new_tokens=1))
    assert (whole[0].num_cached_tokens, early[0].num_cached_tokens) == (320, 0)


def test_a_sequence_that_crosses_the_rope_switch_is_computed_again_and_shares_only_with_long_ones():
    runner = ToyRunner(rope_switch=64)
    engine = toy_engine(runner)
    run_to_end(engine, toy_job(text(60), max_new_tokens=10))
    assert runner.num_computed == 64 + 69
    results = [run_to_end(engine, toy_job(text(48) + text(more, 1), max_new_tokens=1))[0] for more in (5, 50)]
    assert [events[0].num_cached_tokens for events in results] == [48, 48]


def test_requests_that_arrive_together_compute_their_prefix_once():
    runner = ToyRunner()
    jobs = [toy_job(text(1600) + text(10 + seed, seed + 1), max_new_tokens=1) for seed in range(8)]
    run_to_end(toy_engine(runner), *jobs)
    assert runner.num_computed == 1600 + sum(10 + seed for seed in range(8))


def test_choices_compute_their_prompt_once():
    runner = ToyRunner()
    (events,) = run_to_end(toy_engine(runner), toy_job(text(325), n=6, max_new_tokens=1))
    assert runner.num_computed == 320 + 6 * 5
    assert len(events) == 6


def test_a_chat_turn_computes_only_its_new_tokens():
    runner, history = ToyRunner(), []
    engine = toy_engine(runner)
    for turn in range(10):
        num_old = len(history)
        history += text(23, turn)
        (events,) = run_to_end(engine, toy_job(history, max_new_tokens=41))
        assert num_old - BLOCK_SIZE <= events[0].num_cached_tokens <= num_old
        history += outputs_of(events)[0]
    assert runner.num_computed <= len(history) + 10 * BLOCK_SIZE


@pytest.mark.parametrize(
    ("second", "num_cached"), [({}, 48), ({"adapter": "a"}, 0), ({"paged": False}, 0), ({"prompt_logprobs": 0}, 0)]
)
def test_who_shares_a_prefix(second, num_cached):
    engine = toy_engine()
    run_to_end(engine, toy_job(text(64)))
    (events,) = run_to_end(engine, toy_job(text(64), **second))
    assert events[0].num_cached_tokens == num_cached


def test_sequences_that_are_not_paged_never_guess():
    engine = toy_engine(ToyRunner(pull=20), prompt_lookup=True, draft=ToyRunner())
    run_to_end(engine, toy_job(list(range(VOCAB_SIZE)) * 3, paged=False, max_new_tokens=30))
    assert engine.speculator.num_guessed == 0


def test_prompt_logprobs_hold_few_rows_at_a_time():
    runner = ToyRunner()
    results = run_to_end(toy_engine(runner), *(toy_job(text(700, seed), prompt_logprobs=0) for seed in range(3)))
    assert [len(events[0].prompt_logprobs) for events in results] == [700] * 3
    assert max(sum(chunk.num_logits for chunk in chunks) for chunks in runner.steps) <= MAX_SCORED_ROWS + 3


def test_cached_prefixes_do_not_grow_the_footprint_without_end():
    engine = toy_engine(num_blocks=10_000, max_cached=20)
    for seed in range(100):
        run_to_end(engine, toy_job(text(72, seed)))
    assert engine.scheduler.pool.num_touched <= 20 + 5 + 1
    (events,) = run_to_end(engine, toy_job(text(72, 97)))
    assert events[0].num_cached_tokens == 64


def finishing_order(engine, **jobs):
    names = {job: name for name, job in jobs.items()}
    for job in names:
        engine.add(job)
    order = []
    while not engine.is_idle:
        order += [names[job] for job, events, _ in engine.step() for event in events if event.finish_reason]
    return order


def test_many_choices_do_not_hold_up_the_next_request():
    order = finishing_order(toy_engine(max_num_seqs=1), many=toy_job([1], n=4), one=toy_job([2]))
    assert order == ["many", "one", "many", "many", "many"]


def test_a_short_prompt_does_not_wait_for_a_long_one():
    jobs = {"long": toy_job(text(9000), max_new_tokens=1), "short": toy_job(text(20, 1), max_new_tokens=1)}
    assert finishing_order(toy_engine(), **jobs) == ["short", "long"]


@pytest.mark.parametrize(("floor", "per_token"), [(0.01, 0.0016), (0.03, 0.005), (0.13, 0.03)])
def test_a_stream_keeps_its_pace_while_a_long_prompt_is_read(floor, per_token):
    """On a simulated clock, for models of about 135M, 360M and 1.7B parameters."""
    pacer = Pacer()
    scheduler = Scheduler(Cache(BlockPool(1000)), 8, pacer, lambda sequence_id: None)

    def step():
        plan = scheduler.schedule()
        seconds = floor + per_token * sum((work.end - work.start) * (1 + work.end / 3000) for work in plan)
        if any(work.end - work.start > 1 for work in plan):
            pacer.observe(cost_of(plan), seconds)
        for work in plan:
            scheduler.cache.advance(work.sequence, work.end)
        stream.token_ids.append(0)
        return seconds

    stream = Sequence(token_ids=text(30), num_prompt_tokens=30, group=0)
    scheduler.waiting.add(stream)
    step()
    prompt = Sequence(token_ids=text(2400, 1), num_prompt_tokens=2400, group=1)
    scheduler.waiting.add(prompt)
    waits = []
    while prompt.num_pending:
        waits.append(step())
    assert max(waits) < 0.5
    assert sum(waits) / len(waits) > 0.15, "steps this short waste time"


def test_steps_are_large_when_nobody_streams():
    pacer = Pacer()
    pacer.observe(64, 0.1)
    assert pacer.prefill_budget(0) == 512
    assert pacer.prefill_budget(token_cost(0)) < 160


def test_scheduling_needs_no_tensor_library():
    script = "import sys, openllm.engine.scheduler; sys.exit(bool({'numpy', 'torch', 'numba'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
