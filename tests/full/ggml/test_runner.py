"""llama.cpp's logits under our block tables, against transformers."""

import pytest

from openllm.backends.ggml import context
from openllm.backends.ggml.runner import GgmlRunner
from openllm_core.engine_config import EngineConfig
from tests.support.backends import generate, open_backend, outputs_of, request
from tests.support.exactness import SCENARIOS, Harness, batched, stepping_back
from tests.support.gguf_files import VOCAB_SIZE, write_gguf
from tests.support.tiny import tiny_checkpoint

OPTIONS = {
    "llama": {},
    "gemma2": {"sliding_window": 8, "query_pre_attn_scalar": 16},
    "mamba": {"intermediate_size": 128},
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folders = {
        name: tiny_checkpoint(tmp_path_factory.mktemp(name), name, vocab_size=VOCAB_SIZE, **options)
        for name, options in OPTIONS.items()
    }
    return {name: write_gguf(folder, folder / "model.gguf") for name, folder in folders.items()}


def check(file, scenarios, *, is_paged=True):
    runner = GgmlRunner(file, EngineConfig(kv_cache_dtype="float32", threads=1))
    assert runner.is_paged(None) == is_paged
    harness = Harness(runner, file.parent, tolerance=1e-3)  # llama.cpp looks GELU up in a table of 16 bits.
    for scenario in scenarios:
        scenario(harness)
    runner.close()


def test_a_model_with_full_attention(tiny):
    check(tiny["llama"], SCENARIOS)


@pytest.mark.parametrize("name", ["gemma2", "mamba"])
def test_a_model_that_forgets_positions_shares_none(tiny, name):
    check(tiny[name], [scenario for scenario in SCENARIOS if scenario is not stepping_back], is_paged=False)


def test_a_step_may_be_larger_than_a_batch(tiny, monkeypatch):
    monkeypatch.setattr(context, "_BATCH_SIZE", 128)
    check(tiny["llama"], [batched])


def test_a_full_cache_changes_no_answer_of_the_pt_backend(tiny, tmp_path):
    prefix = list(range(10, 50))
    requests = [request([*prefix, 60 + number], max_new_tokens=40) for number in range(6)]
    requests += [request(prefix[3:], num_beams=3), request(prefix, n=3, temperature=1, seed=1)]
    settings = {"kv_cache_dtype": "float32", "threads": 1}
    ours = open_backend(tiny["llama"], tmp_path, name="ggml", kv_cache_size=10 * 16 * 512, **settings)
    reference = open_backend(tiny["llama"].parent, tmp_path, runner="plain", threads=1)
    events = generate(ours, *requests)
    assert list(map(outputs_of, events)) == list(map(outputs_of, generate(reference, *requests)))
    assert ours.stats().num_preemptions > 0
    assert events[1][0].num_cached_tokens == 32


def test_the_smallest_cache_lowers_the_context(tiny, tmp_path):
    backend = open_backend(tiny["llama"], tmp_path, name="ggml", kv_cache_size=2 * 16 * 256, threads=1)
    assert backend.context_length == 32
    assert len(*outputs_of(*generate(backend, request([5] * 20)))) == 12
