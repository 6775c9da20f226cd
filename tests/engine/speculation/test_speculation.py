"""Guessing changes how many steps an output takes, and nothing else."""

import random
from collections import Counter

import numpy as np
import pytest

from openllm.engine.speculation.lookup import PromptLookup
from openllm.engine.speculation.pricing import Offer, Pricing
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

COUNTING = list(range(VOCAB_SIZE)) * 2


def guessing_engine(source, runner=None):
    pull = runner.pull if runner else 2.0
    return toy_engine(
        runner, prompt_lookup=source == "lookup", draft=ToyRunner(pull, False) if source == "draft" else None
    )


@pytest.mark.parametrize("source", ["lookup", "draft"])
def test_the_sampled_distribution_is_the_models(source):
    engine, num_draws = guessing_engine(source, ToyRunner(pull=3.5)), 3000
    jobs = (toy_job(COUNTING, seed=seed, max_new_tokens=3) for seed in range(num_draws))
    counts = Counter(tuple(outputs_of(*run_to_end(engine, job))[0]) for job in jobs)
    assert 200 < engine.speculator.num_accepted < engine.speculator.num_guessed - 200

    def chances(tokens):
        weights = np.exp(toy_logits(COUNTING + tokens, pull=3.5).astype(float))
        return weights / weights.sum()

    exact = np.array([[chances([])[a] * chances([a])[b] * chances([a, b]) for b in range(12)] for a in range(12)])
    seen = np.zeros_like(exact)
    for tokens, count in counts.items():
        seen[tokens] = count
    assert (np.abs(seen - exact * num_draws) <= 4.5 * np.sqrt(exact * num_draws) + 3).all()


@pytest.mark.parametrize("source", ["lookup", "draft"])
@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 3}, {"frequency_penalty": 0.2, "logprobs": 2}])
def test_a_seed_gives_the_same_output_in_fewer_steps(source, fields):
    runner = ToyRunner(pull=6)
    job = toy_job(COUNTING, max_new_tokens=120, **fields)
    (events,) = run_to_end(guessing_engine(source, runner), job)
    assert outputs_of(events) == [sample_without_engine(job.request, 0, pull=6)]
    assert len(runner.steps) < 60
    assert all(len(event.logprobs or event.token_ids) == len(event.token_ids) for event in events)


def test_a_draft_equal_to_the_model_is_never_wrong_even_after_a_prefix_hit():
    engine = toy_engine(draft=ToyRunner())
    for last in range(3):
        run_to_end(engine, toy_job([*COUNTING * 3, last], temperature=0, max_new_tokens=100))
    assert engine.speculator.num_accepted == engine.speculator.num_guessed > 200


def test_a_draft_with_a_short_context_stops_guessing_there():
    draft = ToyRunner()
    draft.context_length = 40
    job = toy_job(COUNTING, temperature=0, max_new_tokens=60)
    assert outputs_of(*run_to_end(toy_engine(draft=draft), job)) == [sample_without_engine(job.request, 0)]
    assert 30 < max(chunk.start + len(chunk.token_ids) for chunks in draft.steps for chunk in chunks) <= 40


@pytest.mark.parametrize("source", ["lookup", "draft"])
def test_guessing_backs_off_when_it_is_mostly_wrong(source):
    draft = ToyRunner(pull=50, strict=False) if source == "draft" else None
    engine = toy_engine(ToyRunner(pull=-50 if draft else 0), prompt_lookup=not draft, draft=draft)
    run_to_end(engine, toy_job([1], temperature=2, max_new_tokens=600))
    assert 0 < engine.speculator.num_guessed < 0.35 * 600


def test_a_crowd_does_not_guess():
    engine = guessing_engine("lookup", ToyRunner(pull=20))
    engine._pacer.prefill_budget = lambda decode_work: 512
    run_to_end(engine, *(toy_job([first % 12, *COUNTING[-14:]], max_new_tokens=20) for first in range(16)))
    assert engine.speculator.num_guessed == 0


def test_lookup_finds_its_place_again_after_an_edit():
    original = random.Random(0).sample(range(1000), 100)
    tokens, lookup = [*original, 1001, *original[:20]], PromptLookup()
    lookup.read(tokens)
    assert lookup.guess(tokens, 3) == original[20:23]
    tokens.append(1002)
    lookup.read(tokens)
    assert lookup.chances(3) == []
    tokens += original[21:23]
    lookup.read(tokens)
    assert lookup.guess(tokens, len(lookup.chances(3))) == original[23:26]


def test_rows_go_to_the_likeliest_guesses_and_cost_more_in_a_batch():
    sure, fair, poor = (Offer([chance] * 7, 0.0) for chance in (0.98, 0.5, 0.05))
    assert [Pricing().allot([offer], 1) for offer in (sure, fair, poor)] == [[7], [3], [0]]
    assert Pricing().allot([fair], 8) == [0]
    assert Pricing().allot([poor, sure], 2) == [0, 7]


def test_a_runner_whose_rows_are_dear_gets_fewer_guesses():
    pricing, offer = Pricing(), Offer([0.3], 0.0)
    assert pricing.allot([offer], 1) == [1]
    for _ in range(60):
        pricing.observe(1, 0, 0.040)
        pricing.observe(1, 1, 0.065)
    assert pricing.allot([offer], 1) == [0]
