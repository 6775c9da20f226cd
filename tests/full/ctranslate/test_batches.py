"""Batching, the queue, and the settings that CTranslate2 lacks, on a tiny model."""

import asyncio
import gc
import threading
from collections import Counter

import numpy as np
import pytest

from openllm.backends.ctranslate.model import Model
from openllm.engine.sampling.sampler import candidates
from openllm_core.exceptions import GenerationError, OverloadedError
from tests.support.backends import complete, generate, open_backend, outputs_of, request
from tests.support.exactness import reference_logits, reference_model
from tests.support.server import eventually

ENDLESS = {"max_new_tokens": 100_000}


@pytest.fixture(scope="module")
def llama(tiny):
    return tiny("llama", max_position_embeddings=200_000)


@pytest.fixture
def load(llama):
    return lambda **engine: open_backend(llama, llama / "derived", name="ctranslate", threads=1, **engine)


@pytest.fixture
def batch_sizes(monkeypatch):
    sizes, decode = [], Model.decode
    monkeypatch.setattr(
        Model, "decode", lambda self, rows, *args, **kw: sizes.append(len(rows)) or decode(self, rows, *args, **kw)
    )
    return sizes


def test_requests_alike_share_a_batch_and_keep_their_answers(load, batch_sizes, monkeypatch):
    monkeypatch.setattr("openllm.backends.ctranslate.waiting_room._LULL_SECONDS", 0.2)
    backend, prompts = load(), [list(range(5, 5 + length)) for length in (1, 2, 7, 30, 200, 210)]
    together = generate(backend, *(request(prompt, max_new_tokens=3 + len(prompt) % 5) for prompt in prompts))
    assert sorted(batch_sizes) == [1, 2, 3]
    alone = [complete(backend, prompt, max_new_tokens=3 + len(prompt) % 5) for prompt in prompts]
    assert list(map(outputs_of, together)) == alone


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 5, "temperature": 1, "n": 2, "typical_p": 0.8},
        {"repetition_penalty": 3, "presence_penalty": 1},
        {"no_repeat_ngram_size": 1, "max_new_tokens": 200, "suppress_tokens": [9]},
        {"logprobs": 0, "max_new_tokens": 300},
        {"temperature": 1, "top_p": 0},
    ],
    ids=str,
)
def test_a_setting_that_it_lacks_gives_the_tokens_of_pt(load, llama, fields):
    reference = open_backend(llama, llama / "derived", runner="plain", max_model_len=512, threads=1)
    assert complete(load(), [5, 6, 7], **fields) == complete(reference, [5, 6, 7], **fields)


@pytest.mark.parametrize("fields", [{}, {"min_p": 0.4, "logit_bias": {11: 4}}], ids=["native", "corrected"])
def test_sampled_tokens_have_the_right_distribution(load, llama, fields):
    asked = request([5, 6, 7], max_new_tokens=1, temperature=0.6, top_k=12, top_p=0.8, n=100, **fields)
    logits = reference_logits(reference_model(llama), [5, 6, 7], 3)[-1]
    logits[11] += fields.get("logit_bias", {11: 0})[11]
    token_ids, _, weights = candidates(logits, asked.config)
    backend = load(max_queue=2000)
    drawn = Counter(event.token_ids[0] for events in generate(backend, *[asked] * 20) for event in events)
    assert set(drawn) == set(token_ids)
    shares = np.array([drawn[token_id] for token_id in token_ids]) / 2000
    assert np.abs(shares - weights / weights.sum()).max() < 0.06  # over five standard deviations


def test_a_full_queue_refuses_and_then_recovers(load):
    backend = load(max_num_seqs=1, max_queue=1)

    async def run():
        streams = [await backend.submit(request([5], **ENDLESS)) for _ in range(2)]
        await anext(streams[0])
        assert (backend.stats().num_running, backend.stats().num_waiting) == (1, 1)
        with pytest.raises(OverloadedError):
            await backend.submit(request([5]))
        for stream in streams:
            await stream.aclose()

    asyncio.run(run())
    assert len(*complete(backend, [5])) == 12


def test_a_reader_who_stalls_is_cut_off(load, monkeypatch):
    monkeypatch.setattr("openllm.backends.ctranslate.lanes.MAX_UNREAD_EVENTS", 20)
    backend = load()

    async def run():
        stream = await backend.submit(request([5], **ENDLESS))
        await anext(stream)
        eventually(lambda: backend.stats().num_running == 0)
        return [event async for event in stream]

    with pytest.raises(GenerationError, match="not being read"):
        asyncio.run(run())


def test_one_requests_error_fails_no_other(load):
    backend = load()
    with pytest.raises(GenerationError, match="No token is left"):
        complete(backend, [5], n=2, suppress_tokens=list(range(259)))
    assert len(*complete(backend, [5])) == 12
    assert (backend.stats().num_running, backend.stats().num_waiting) == (0, 0)


def test_closing_fails_what_runs(load):
    backend = load()

    async def run():
        stream = await backend.submit(request([5], **ENDLESS))
        await anext(stream)
        backend.close()
        return [event async for event in stream]

    with pytest.raises(GenerationError, match="closed"):
        asyncio.run(run())
    assert not backend.stats().healthy


def test_a_dropped_backend_leaves_no_thread(load):
    before = set(threading.enumerate())
    complete(load(), [5])
    gc.collect()
    assert [thread for thread in set(threading.enumerate()) - before if thread.name == "openllm-ctranslate"] == []
