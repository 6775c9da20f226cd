"""Cuts and penalties against the processors of transformers, on the same logits."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf

from openllm.engine.sampling.continuation import Continuation
from openllm.engine.sampling.sampler import Sampler, candidates, logprobs_at
from openllm_core.exceptions import GenerationError
from openllm_core.generation import GenerationConfig

WARPERS = {
    "temperature": (hf.TemperatureLogitsWarper, [0.3, 0.8, 2.0]),
    "top_k": (hf.TopKLogitsWarper, [1, 40, 900, 10**6]),
    "top_p": (hf.TopPLogitsWarper, [0.0, 0.3, 0.95, 0.999]),
    "min_p": (hf.MinPLogitsWarper, [0.001, 0.1, 1.0]),
    "typical_p": (hf.TypicalLogitsWarper, [0.2, 0.9]),
    "epsilon_cutoff": (hf.EpsilonLogitsWarper, [1e-4, 0.02, 0.9]),
    "eta_cutoff": (hf.EtaLogitsWarper, [1e-3, 0.5]),
}


def random_logits(seed, size, spread=3.0):
    return (np.random.default_rng(seed).normal(size=size) * spread).astype(np.float32)


def distribution(logits, config):
    token_ids, _, weights = candidates(logits, config)
    probabilities = np.zeros(len(logits))
    probabilities[slice(None) if token_ids is None else token_ids] = weights / weights.sum()
    return probabilities


def check_against_warpers(logits, fields):
    scores = torch.tensor(logits[None], dtype=torch.float64)
    for name, (warper, _) in WARPERS.items():
        if name in fields:
            scores = warper(fields[name])(None, scores)
    difference = distribution(logits, GenerationConfig(**fields)) - scores.softmax(-1)[0].numpy()
    assert np.abs(difference).sum() < 1e-4, fields


@pytest.mark.parametrize("size", [37, 20_011])
@pytest.mark.parametrize("name", WARPERS)
def test_each_cut_equals_transformers(name, size):
    for value in WARPERS[name][1]:
        for spread in (0.5, 4.0):
            check_against_warpers(random_logits(size, size, spread), {name: value})


def test_cuts_combine_in_the_order_of_transformers():
    for seed in range(150):
        rng = random.Random(seed)
        logits = random_logits(seed, rng.choice([100, 5000]))
        logits[rng.sample(range(len(logits)), rng.choice([0, 80]))] = -np.inf
        check_against_warpers(logits, {name: rng.choice(WARPERS[name][1]) for name in rng.sample(list(WARPERS), 3)})


@pytest.mark.parametrize(("size", "fields"), [(30, {}), (3000, {}), (3000, {"top_k": 20}), (3000, {"top_p": 0.9})])
def test_draws_follow_the_distribution(size, fields):
    logits, config, num_draws = random_logits(1, size), GenerationConfig(seed=1, **fields), 5000
    logits[::3] = -np.inf
    sampler = Sampler(config, 0)
    counts = np.bincount([sampler.sample(logits) for _ in range(num_draws)], minlength=size)
    expected = distribution(logits, config) * num_draws
    assert not counts[expected == 0].any()
    assert (np.abs(counts - expected) <= 4.5 * np.sqrt(expected) + 3).all()


def test_seeds_repeat_and_choices_differ():
    def draws(seed, index):
        sampler = Sampler(GenerationConfig(seed=seed), index)
        return tuple(sampler.sample(np.zeros(1000, np.float32)) for _ in range(8))

    assert draws(0, 0) == draws(0, 0)
    assert len({draws(0, 0), draws(0, 1), draws(1, 0), draws(-1, 0), draws(None, 0), draws(None, 0)}) == 6


def test_the_least_temperature_is_greedy():
    logits = random_logits(0, 100)
    assert Sampler(GenerationConfig(temperature=1e-300), 0).sample(logits) == logits.argmax()


@pytest.mark.parametrize("fields", [{"temperature": 0}, {}, {"top_k": 5}, {"top_p": 0.5}])
@pytest.mark.parametrize(("value", "message"), [(-np.inf, "No token is left"), (np.nan, "not finite")])
def test_logits_that_allow_nothing_are_an_error(fields, value, message):
    with pytest.raises(GenerationError, match=message):
        Sampler(GenerationConfig(**fields), 0).sample(np.full(1000, value, np.float32))


def test_logprobs_hold_the_likeliest_and_the_chosen():
    logits = random_logits(0, 1000)
    expected = torch.tensor(logits).log_softmax(-1)
    worst = int(logits.argmin())
    token_ids = [*expected.topk(3).indices.tolist(), worst]
    assert logprobs_at(logits, worst, 3) == pytest.approx({i: float(expected[i]) for i in token_ids}, abs=1e-5)
    assert list(logprobs_at(logits, worst, 0)) == [worst]


PROMPT = [3, 1, 4, 1, 5]
PROCESSORS = {
    "logit_bias": ({1: 2.5, 7: -100}, lambda: hf.SequenceBiasLogitsProcessor({(1,): 2.5, (7,): -100.0})),
    "repetition_penalty": (1.3, lambda: hf.RepetitionPenaltyLogitsProcessor(1.3)),
    "no_repeat_ngram_size": (3, lambda: hf.NoRepeatNGramLogitsProcessor(3)),
    "bad_words_ids": (
        [[2], [6], [1, 3], [3, 1, 4]],
        lambda: hf.NoBadWordsLogitsProcessor([[2], [6], [1, 3], [3, 1, 4]], 2),
    ),
    "min_length": (9, lambda: hf.MinLengthLogitsProcessor(9, 2)),
    "min_new_tokens": (9, lambda: hf.MinNewTokensLengthLogitsProcessor(len(PROMPT), 9, 2)),
    "suppress_tokens": ([0, 8], lambda: hf.SuppressTokensLogitsProcessor([0, 8])),
}


def adjusted_along_a_history(config, tokens):
    continuation = Continuation(config, PROMPT.copy())
    for step, token_id in enumerate(tokens):
        logits = random_logits(step, 200)
        yield PROMPT + tokens[:step], logits, continuation.adjusted(logits)
        continuation.append(token_id)
        if step % 25 == 0:
            continuation = continuation.fork()


@pytest.mark.parametrize("names", [*([name] for name in PROCESSORS), list(PROCESSORS)], ids="+".join)
def test_penalties_equal_transformers(names):
    config = GenerationConfig(eos_token_id=2, **{name: PROCESSORS[name][0] for name in names})
    processors = hf.LogitsProcessorList(PROCESSORS[name][1]() for name in names)
    tokens = random.Random(0).choices([1, 3, 4, 5], k=40) + list(range(100, 200))
    for history, logits, adjusted in adjusted_along_a_history(config, tokens):
        expected = processors(torch.tensor([history]), torch.tensor(logits[None]))[0]
        np.testing.assert_allclose(adjusted, expected.numpy(), rtol=1e-6)


@pytest.mark.parametrize("window", [1, 7, 10**9])
def test_a_repetition_window_hides_the_earlier_tokens(window):
    config = GenerationConfig(repetition_penalty=1.5, repetition_window=window)
    for history, logits, adjusted in adjusted_along_a_history(config, random.Random(0).choices(range(3, 30), k=40)):
        expected = hf.RepetitionPenaltyLogitsProcessor(1.5)(
            torch.tensor([history[-window:]]), torch.tensor(logits[None])
        )
        np.testing.assert_allclose(adjusted, expected[0].numpy(), rtol=1e-6)


@pytest.mark.parametrize("size", [1, 2, 7, 10**9])
def test_any_ngram_size_equals_transformers(size):
    tokens = random.Random(0).choices([1, 3], k=60)
    for history, logits, adjusted in adjusted_along_a_history(GenerationConfig(no_repeat_ngram_size=size), tokens):
        expected = hf.NoRepeatNGramLogitsProcessor(size)(torch.tensor([history]), torch.tensor(logits[None]))[0]
        np.testing.assert_array_equal(adjusted, expected.numpy())


@pytest.mark.parametrize("seed", range(40))
def test_ngrams_in_the_prompt_are_banned_as_in_transformers(seed):
    rng = random.Random(seed)
    size, prompt = rng.randint(1, 9), rng.choices([1, 3], [1, rng.choice([1, 9])], k=rng.randint(1, 80))
    logits = np.zeros(5, np.float32)
    expected = hf.NoRepeatNGramLogitsProcessor(size)(torch.tensor([prompt]), torch.tensor(logits[None]))[0]
    adjusted = Continuation(GenerationConfig(no_repeat_ngram_size=size), prompt).adjusted(logits)
    np.testing.assert_array_equal(adjusted, expected.numpy())


def test_presence_and_frequency_count_the_output_alone():
    config = GenerationConfig(presence_penalty=0.5, frequency_penalty=-0.25)
    for history, logits, adjusted in adjusted_along_a_history(config, [1, 9, 9, 1, 9, 20]):
        expected = logits.copy()
        for token_id, count in Counter(history[len(PROMPT) :]).items():
            expected[token_id] -= 0.5 - 0.25 * count
        np.testing.assert_allclose(adjusted, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("fields", "reasons"),
    [
        ({}, [None, "stop"]),
        ({"ignore_eos": True}, [None, None, "length"]),
        ({"ignore_eos": True, "stop_token_ids": [9]}, [None, None, "stop"]),
        ({"max_time": 1e-12}, ["length"]),
    ],
)
def test_why_an_output_ends(fields, reasons):
    continuation = Continuation(GenerationConfig(max_new_tokens=3, eos_token_id=2, **fields), PROMPT.copy())
    assert [continuation.append(token_id) for token_id in [7, 2, 9][: len(reasons)]] == reasons
