"""Each hybrid family through the whole backend. Whatever happens, it gives the bits that it gives alone and cold."""

import random
from contextlib import closing, contextmanager

import attrs
import pytest

from tests.engine.cache.test_window_models import assert_greedy
from tests.support.backends import generate, open_backend, request
from tests.support.families import HYBRIDS, family_checkpoint

SHARED = random.Random(0).choices(range(3, 259), k=100)
PROMPTS = [SHARED + random.Random(seed).choices(range(3, 259), k=20 + 9 * seed) for seed in range(4)]
FIELDS = {"max_new_tokens": 70, "ignore_eos": True, "logprobs": 3}


def bits(events):
    return [(event.index, step) for event in events for step in zip(event.token_ids, event.logprobs, strict=True)]


def ask(backend, *prompts, **fields):
    requests = (attrs.evolve(request(prompt, **FIELDS | fields), marks=[len(SHARED)]) for prompt in prompts)
    return generate(backend, *requests)


@pytest.fixture(scope="module", params=[name for name in HYBRIDS if "," not in name])
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    path = family_checkpoint(folder / "checkpoint", request.param)

    @contextmanager
    def opened(**settings):
        settings = {"runner": "fused", "kv_cache_dtype": "float32", "prompt_lookup": False, "threads": 1} | settings
        with closing(open_backend(path, folder, **settings)) as backend:
            yield backend, backend._thread._engine

    cold = []
    for prompt in PROMPTS:
        with opened() as (backend, _):
            cold += ask(backend, prompt)
    assert_greedy(path, PROMPTS[0], cold[0])
    return opened, [*map(bits, cold)], path


def test_after_a_prefix_hit(model):
    opened, cold, _ = model
    with opened() as (backend, _):
        results = [ask(backend, prompt)[0] for prompt in PROMPTS]
        assert [*map(bits, results)] == cold
        assert [events[0].num_cached_tokens for events in results] == [0, 96, 96, 96]
        first_part = [token_id for _, (token_id, _) in cold[0]][:-1]
        (next_turn,) = ask(backend, PROMPTS[0] + first_part, max_new_tokens=1)
        assert (next_turn[0].num_cached_tokens, bits(next_turn)) == (176, cold[0][-1:])


def test_after_rejected_guesses(model, tmp_path):
    """The draft model is the model itself, with every third guess spoilt."""
    opened, cold, path = model
    with opened(draft=path) as (backend, engine):
        speculator, draft = engine.speculator, engine.speculator.drafter.runner
        speculator.drafter.cost, speculator.pricing.observe, run, rng = (
            0.01,
            lambda *args: None,
            draft.run,
            random.Random(0),
        )
        draft.run = lambda chunks: run(chunks) * rng.choice([1, 1, -1])
        assert [bits(ask(backend, prompt)[0]) for prompt in PROMPTS] == cold
        assert 20 < speculator.num_accepted < speculator.num_guessed - 20


def test_in_a_batch_and_after_preemption(model):
    opened, cold, _ = model
    with opened(threads=3) as (backend, engine):
        step, scheduler, rng = engine.step, engine.scheduler, random.Random(0)

        def step_in_a_cache_that_is_often_full(**options):
            hoard = (
                scheduler.pool.take(scheduler.pool.num_free)
                if len(scheduler.running) > 1 and rng.random() < 0.3
                else []
            )
            outcomes = step(**options)
            scheduler.pool.release(hoard)
            return outcomes

        scheduler.pool.num_blocks = 6 * (
            30 + 3 * scheduler.pool.needs.state_blocks + scheduler.pool.needs.recent_blocks
        )
        engine.step = step_in_a_cache_that_is_often_full
        assert [*map(bits, ask(backend, *PROMPTS))] == cold
        assert scheduler.num_preemptions > 0


def test_after_a_restart(model, monkeypatch):
    monkeypatch.setattr("openllm.engine.cache.disk._LEAST_PLACE", 0)  # These prompts are too short to be kept.
    opened, cold, _ = model
    for num_cached in ([0, 96], [96, 112]):
        with opened(disk_cache_size="1GiB") as (backend, _):
            results = [ask(backend, prompt)[0] for prompt in PROMPTS[:2]]
        assert [*map(bits, results)] == cold[:2]
        assert [events[0].num_cached_tokens for events in results] == num_cached


def test_beams_are_those_of_sequences_that_share_nothing(model):
    opened, *_ = model
    results = []
    for salt in (b"", None):
        with opened() as (backend, _):
            backend._salts = {None: salt}
            results += map(bits, ask(backend, PROMPTS[0], num_beams=3, n=3, max_new_tokens=24))
    assert results[0] == results[1]
