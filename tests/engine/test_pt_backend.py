"""Loading, and the engine under pressure, on tiny random checkpoints."""

import contextlib
import gc
import logging
import random
import threading

import pytest
import torch

from openllm.backends import backend_names, default_backend, load_backend
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.exceptions import NotFoundError, UnsupportedError, ValidationError
from tests.support.backends import complete, generate, open_backend, outputs_of, request
from tests.support.exactness import reference_model
from tests.support.models import PYTHIA, SMOLLM
from tests.support.tiny import tiny_adapter, tiny_checkpoint

BLOCK_BYTES = 2 * 2 * 32 * 4 * 16  # keys and values, layers, width, float32, tokens


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def load(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def load(path, **options):
            backend = open_backend(path, tmp_path_factory.mktemp("cache"), kv_cache_dtype="float32", **options)
            return stack.enter_context(contextlib.closing(backend))

        yield load


def text(length, seed=0):
    return random.Random(seed).choices(range(3, 259), k=length)


@pytest.mark.parametrize(("architecture", "runner"), [("llama", "fused"), ("gpt_neox", "paged"), ("bloom", "plain")])
def test_the_fastest_runner_is_chosen_and_logged(load, tmp_path, caplog, architecture, runner):
    path = tiny_checkpoint(tmp_path, architecture)
    with caplog.at_level(logging.INFO, "openllm"):
        backend = load(path)
    assert backend.runner_name == runner
    assert sum(f"runs on the {runner} runner" in line for line in caplog.messages) == 1
    expected = reference_model(path).generate(torch.tensor([text(20)]), max_new_tokens=12, eos_token_id=None)
    assert complete(backend, text(20)) == expected[:, 20:].tolist()


def test_a_forced_runner_that_does_not_fit_is_refused(load, tmp_path):
    with pytest.raises(UnsupportedError, match="The fused runner cannot run this model"):
        load(tiny_checkpoint(tmp_path, "gpt_neox"), runner="fused")


def test_a_users_loader_is_used(llama, tmp_path):
    model = reference_model(llama)
    spec = ModelSpec(files=ModelFiles(llama, tmp_path), load_model=lambda **options: model)
    with contextlib.closing(load_backend(None, spec)) as backend:
        assert (backend.runner_name, backend.model) == ("paged", model)


@pytest.mark.parametrize("runner", ["fused", "paged", "plain"])
def test_preemption_changes_no_output(load, llama, runner):
    requests = [request(text(20, seed), temperature=1, seed=seed, max_new_tokens=60) for seed in range(4)]
    roomy, tight = load(llama, runner=runner), load(llama, runner=runner, kv_cache_size=11 * BLOCK_BYTES)
    assert list(map(outputs_of, generate(tight, *requests))) == list(map(outputs_of, generate(roomy, *requests)))
    assert tight.stats().num_preemptions > 0
    assert tight.stats().num_used_blocks == 0


@pytest.mark.parametrize("runner", ["fused", "paged", "plain"])
def test_max_model_len_shortens_the_context_and_cannot_lengthen_it(load, llama, runner):
    assert load(llama, runner=runner, max_model_len=100).context_length == 100
    with pytest.raises(ValidationError, match="512"):
        load(llama, runner=runner, max_model_len=513)


def test_a_small_cache_lowers_the_context_and_says_so(load, llama, caplog):
    backend = load(llama, kv_cache_size=4 * BLOCK_BYTES)
    assert backend.context_length == 64
    assert "The context is 64 tokens and not 512" in caplog.text
    assert [len(tokens) for tokens in complete(backend, text(30), max_new_tokens=34, n=2)] == [34, 34]


@pytest.mark.parametrize("runner", ["fused", "paged"])
def test_adapters_on_one_prompt_each_equal_their_run_on_a_cold_engine(load, llama, tmp_path, runner):
    adapters = {name: tiny_adapter(tmp_path / name, llama, seed=seed) for seed, name in enumerate("ab")}
    requests = [request(text(200), adapter=name) for name in (None, "a", "b")]
    cold = [outputs_of(*generate(load(llama, runner=runner, adapters=adapters), each)) for each in requests]
    shared = load(llama, runner=runner, adapters=adapters)
    assert len({str(outputs) for outputs in cold}) == 3
    assert list(map(outputs_of, generate(shared, *requests * 2))) == cold * 2
    assert [events[0].num_cached_tokens for events in generate(shared, *requests)] == [192] * 3


@pytest.mark.parametrize("seed", range(12))
def test_beam_search_equals_transformers_where_beams_end_often(load, llama, seed):
    rng = random.Random(seed)
    fields = {
        "max_new_tokens": 24,
        "num_beams": rng.choice([2, 3, 5]),
        "num_return_sequences": 2,
        "length_penalty": rng.choice([-1.0, 0.0, 1.0, 2.0]),
        "early_stopping": rng.random() < 0.5,
        "repetition_penalty": rng.choice([1.0, 1.3]),
        "eos_token_id": rng.sample(range(3, 259), 12),
    }
    prompt = text(25, seed)
    rows = reference_model(llama).generate(torch.tensor([prompt]), **fields)[:, len(prompt) :].tolist()
    ends = [next((i + 1 for i, token in enumerate(row) if token in fields["eos_token_id"]), None) for row in rows]
    backend = load(llama, max_num_seqs=rng.choice([1, 64]))
    assert complete(backend, prompt, **fields) == [row[:end] for row, end in zip(rows, ends, strict=True)]


@pytest.mark.parametrize("runner", ["fused", "paged"])
def test_a_draft_model_changes_no_output(load, tmp_path, runner):
    target = tiny_checkpoint(tmp_path / "target", "llama", num_hidden_layers=12)
    model = reference_model(target)
    with torch.no_grad():  # The later layers matter little, so the first alone is a fair draft.
        for layer in model.model.layers[1:]:
            layer.self_attn.o_proj.weight *= 0.05
            layer.mlp.down_proj.weight *= 0.05
    model.save_pretrained(target)
    del model.model.layers[1:]
    model.config.num_hidden_layers = 1
    model.save_pretrained(tmp_path / "draft")
    alone, assisted = (
        load(target, runner=runner),
        load(target, runner=runner, draft=tmp_path / "draft", prompt_lookup=False),
    )
    for fields in ({}, {"temperature": 0.3, "seed": 1}):
        expected = complete(alone, text(40), max_new_tokens=60, **fields)
        assert complete(assisted, text(40), max_new_tokens=60, **fields) == expected
    assert 0 < assisted.stats().num_accepted_draft_tokens < assisted.stats().num_draft_tokens


def test_a_draft_with_another_vocabulary_is_refused(load, llama, tmp_path):
    target = tiny_checkpoint(tmp_path / "a", "llama", tokenizer=SMOLLM, vocab_size=50304)
    other = tiny_checkpoint(tmp_path / "b", "llama", tokenizer=PYTHIA, vocab_size=50304)
    for draft in (other, llama):
        with pytest.raises(UnsupportedError, match="own tokenizer"):
            load(target, draft=draft)


def test_a_dropped_backend_leaves_no_thread(llama, tmp_path):
    before = set(threading.enumerate())
    complete(open_backend(llama, tmp_path), [1])
    gc.collect()
    assert [thread for thread in set(threading.enumerate()) - before if thread.name == "openllm-engine"] == []


def test_backends_are_found_by_name(tmp_path, monkeypatch):
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[openllm.backends]\necho = builtins:repr\n")
    monkeypatch.syspath_prepend(tmp_path)
    spec = ModelSpec(files=ModelFiles(tmp_path, tmp_path))
    assert {"echo", "pt"} <= set(backend_names())
    assert load_backend("echo", spec) == repr(spec)
    assert [default_backend(tmp_path, name) for name in ("echo", "absent", None)] == ["echo", "pt", "pt"]
    with pytest.raises(NotFoundError, match="Did you mean 'echo'"):
        load_backend("ecko", spec)
