"""Models with window layers through the whole backend, against transformers in float32."""

from contextlib import closing

import pytest

from tests.support.backends import generate, open_backend, outputs_of, request
from tests.support.exactness import reference_logits, reference_model
from tests.support.families import family_checkpoint


def assert_greedy(path, prompt, events):
    (reply,) = outputs_of(events)
    expected = reference_logits(reference_model(path), prompt + reply, 0)[len(prompt) - 1 : -1].argmax(axis=1)
    assert reply == expected.tolist()


@pytest.mark.parametrize("name", ["mistral", "gpt_oss", "gemma3", "gemma4, small"])
def test_prefixes_are_shared_and_guesses_are_checked(name, tmp_path):
    path, shared = family_checkpoint(tmp_path / "target", name), list(range(5, 165))
    with closing(open_backend(path, tmp_path, draft=path, kv_cache_dtype="float32", threads=1)) as backend:
        speculator = backend._thread._engine.speculator
        speculator.drafter.cost, speculator.pricing.observe = 0.01, lambda *args: None
        for num_cached, prompt in ((0, [*shared, 7]), (160, [*shared, 8, 9])):
            (events,) = generate(backend, request(prompt, max_new_tokens=40, ignore_eos=True))
            assert events[0].num_cached_tokens == num_cached
            assert_greedy(path, prompt, events)
        assert speculator.num_accepted > 0


def test_a_cache_that_could_not_hold_every_layer_whole_serves_the_whole_context(tmp_path):
    path, prompt = family_checkpoint(tmp_path / "target", "gemma3"), list(range(5, 245)) * 2
    whole_layer = 512 * 3 * (10 + 16) * 4  # Tokens, KV heads, a key and a padded value, bytes.
    settings = {"kv_cache_dtype": "float32", "kv_cache_size": 3 * whole_layer // 2, "threads": 1}
    with closing(open_backend(path, tmp_path, **settings)) as backend:
        assert backend.context_length == 512
        for events in generate(backend, *[request(prompt, max_new_tokens=20, ignore_eos=True)] * 2):
            assert_greedy(path, prompt, events)
