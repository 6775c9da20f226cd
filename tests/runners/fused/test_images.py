"""Each family's decoder with images, under the real engine, against transformers in float32."""

import functools
import itertools
import json
import logging

import attrs
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer

from openllm.engine.cache.blocks import BlockPool
from openllm.engine.cache.cache import Cache
from openllm.engine.engine import Engine
from openllm.engine.job import Job
from openllm.engine.speculation.speculator import Speculator
from openllm.models.vision.families import folder_vision
from openllm.runners.fused import load_fused
from openllm.runners.fused.sizes import WeightBytes
from openllm.runners.fused.tower import Tower
from openllm_core.backend import ModelFiles, PromptImage
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import UnsupportedError, ValidationError
from tests.support.backends import generate, open_backend, outputs_of, request
from tests.support.towers import SEEING, noise, reference_inputs, reference_model, save_processor, seeing_checkpoint
from tests.support.toy_engine import run_to_end

VOCAB_SIZE, NUM_LIKELIEST = 320, 100
SPECIAL = list(range(259, VOCAB_SIZE))
ONE = ["Tell me what this shows: ", noise(60, 36), " Be brief."]
TWO = ["First ", noise(40, 52, 1), " and then ", noise(36, 30, 2), " differ in what? Say all that you can."]


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return functools.cache(lambda name: seeing_checkpoint(tmp_path_factory.mktemp("seeing"), name))


def image_request(path, parts, **fields):
    processor, tokenizer = folder_vision(path).processor, Tokenizer.from_file(str(path / "tokenizer.json"))
    token_ids, images = [], []
    for part in parts:
        prepared, start = None if isinstance(part, str) else processor.prepare(part), len(token_ids)
        token_ids += tokenizer.encode(prepared.text if prepared else part, add_special_tokens=False).ids
        if prepared:
            place = {"start": start, "end": len(token_ids), "placeholder": ()}
            images.append(PromptImage(digest=part.tobytes()[:32], picture=part.copy, inputs=prepared.inputs, **place))
    fields = {"logprobs": NUM_LIKELIEST, "suppress_tokens": SPECIAL} | fields
    return attrs.evolve(request(token_ids, **fields), images=images)


def rows_of(events):
    """The log-probabilities after each token that has any. Those that were not given are NaN."""
    rows = [*(events[0].prompt_logprobs or ())[1:], *(row for event in events for row in event.logprobs)]
    return np.array([[row.get(token_id, np.nan) for token_id in range(VOCAB_SIZE)] for row in rows])


@torch.inference_mode()
def check_against(model, path, parts, asked, events):
    placeholder, output = folder_vision(path).processor.placeholder, torch.tensor([outputs_of(events)[0][:-1]])
    text = "".join(part if isinstance(part, str) else placeholder for part in parts)
    inputs = reference_inputs(path, text, [part for part in parts if not isinstance(part, str)])
    assert inputs["input_ids"][0].tolist() == asked.token_ids
    more = {"input_ids": output, "attention_mask": torch.ones_like(output)}
    more |= {name: torch.zeros_like(output) for name in inputs if name.endswith("token_type_ids")}
    inputs |= {name: torch.cat([inputs[name], each], 1) for name, each in more.items()}
    rows = rows_of(events)
    expected, is_given = model(**inputs).logits[0, -len(rows) :].log_softmax(-1).numpy(), ~np.isnan(rows)
    assert is_given.sum(axis=1).min() >= NUM_LIKELIEST
    np.testing.assert_allclose(rows[is_given], expected[is_given], atol=1e-4, rtol=0)


def engine_of(runner, num_blocks=2000, budgets=(2048,)):
    runner.allocate(num_blocks)
    cache = Cache(BlockPool(num_blocks, needs=runner.cache_needs))
    engine, budgets = Engine(runner, cache, 8, Speculator(prompt_lookup=True), 2**20), itertools.cycle(budgets)
    engine._pacer.prefill_budget = lambda decode_work: next(budgets)
    return engine


def job_of(engine, asked):
    return Job(asked, images=engine.encodings.reader.place(asked))


def run(engine, *requests):
    return run_to_end(engine, *(job_of(engine, each) for each in requests))


def load(path, cache_dir, threads=1):
    return load_fused(ModelFiles(path, cache_dir), EngineConfig(kv_cache_dtype="float32", threads=threads), {})


@pytest.mark.parametrize("name", [name for name in SEEING if name not in ("smolvlm", "qwen3_5_moe", "qwen4")])
def test_logits_are_those_of_transformers_and_the_same_bits_however_they_are_computed(
    name, seeing, tmp_path, monkeypatch
):
    path = seeing(name)
    runner, model = load(path, tmp_path), reference_model(path)
    scored = [image_request(path, parts, prompt_logprobs=NUM_LIKELIEST) for parts in (ONE, TWO)]
    alone = []
    for parts, asked in zip((ONE, TWO), scored, strict=True):
        (events,) = run(engine_of(runner), asked)
        alone.append(rows_of(events))
        check_against(model, path, parts, asked, events)

    def check(results):
        for events, rows in zip(results, alone, strict=False):
            np.testing.assert_array_equal(got := rows_of(events), rows[-len(got) :])

    # In small chunks and pieces, on two threads, with a stream's steps between them.
    monkeypatch.setattr("openllm.runners.fused.runner._PIECE_PRODUCTS", 0)
    monkeypatch.setattr("openllm.engine.engine.image_seconds", lambda step_seconds: 0.0)
    stream = request([5, 6, 7], max_new_tokens=100)
    check(run(engine_of(load(path, tmp_path, threads=2), budgets=(5, 37, 16)), *scored, stream))
    # After a hit that another question left, and after one of its own.
    plain, engine = [image_request(path, parts) for parts in (ONE, TWO)], engine_of(runner)
    run(engine, *(image_request(path, [*parts[:-1], " What colour is it all?"]) for parts in (ONE, TWO)))
    for _ in range(2):
        check(results := run(engine, *plain))
    assert all(events[0].num_cached_tokens for events in results)
    # Preempted within its reply, with the cache lost.
    engine, events = engine_of(runner, budgets=(40,)), []
    engine.add(job := job_of(engine, plain[0]))
    while len(events) < 3:
        events += [event for outcome in engine.step() for event in outcome.events]
    (sequence,) = engine.scheduler.running
    engine.scheduler.remove(sequence)
    engine.scheduler.waiting.add(sequence)
    engine.scheduler.pool.find = lambda key: None
    check([events + run_to_end(engine, job)[0]])


def test_an_image_that_attends_both_ways_may_be_longer_than_a_pass(tmp_path):
    path = seeing_checkpoint(tmp_path / "model", "gemma4_unified", max_soft_tokens=560)
    asked = image_request(path, ONE)
    assert asked.images[0].end - asked.images[0].start > 512
    (events,) = run(engine_of(load(path, tmp_path / "cache")), asked)
    check_against(reference_model(path), path, ONE, asked, events)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_guesses_change_nothing(name, seeing, tmp_path):
    path = seeing(name)
    asked, results = image_request(path, TWO, max_new_tokens=30, repetition_penalty=1.1), []
    for draft in (None, path):
        backend = open_backend(path, tmp_path, draft=draft, threads=1, prompt_lookup=False)
        if draft:
            speculator = backend._thread._engine.speculator
            speculator.pricing.allot = lambda offers, num_rows: [min(3, len(offer.chances)) for offer in offers]
        results += generate(backend, asked)
        assert bool(backend.stats().num_draft_tokens) == bool(draft)
        backend.close()
    np.testing.assert_array_equal(*map(rows_of, results))


def test_the_disk_cache_spares_the_encoding_unless_images_are_prepared_otherwise(tmp_path, monkeypatch):
    path, encode, encoded = seeing_checkpoint(tmp_path / "model", "gemma3"), Tower.encode, []
    monkeypatch.setattr(Tower, "encode", lambda self, inputs: encoded.append(1) or encode(self, inputs))

    def restart():
        backend = open_backend(path, tmp_path, threads=1, disk_cache_size=2**24)
        assert "images" in backend.capabilities
        (events,) = generate(backend, image_request(path, TWO))
        backend.close()
        return rows_of(events)

    np.testing.assert_array_equal(restart(), restart())
    assert len(encoded) == 2
    save_processor(path, "gemma3", resample=0)
    restart()
    assert len(encoded) == 4


def test_an_adapter_applies_to_images_unless_it_changes_the_tower(seeing, tmp_path):
    import peft

    path, models = seeing("gemma3"), {}
    for name, modules in {"text": r".*language_model.*\.(q|v|up)_proj", "both": ["q_proj"]}.items():
        config = peft.LoraConfig(r=4, target_modules=modules, init_lora_weights=False)
        models[name] = peft.get_peft_model(reference_model(path), config).eval()
        models[name].save_pretrained(tmp_path / name)
    adapters = {name: tmp_path / name for name in models}
    backend = open_backend(path, tmp_path, adapters=adapters, threads=1, kv_cache_dtype="float32")
    asked = image_request(path, ONE, adapter="text")
    _, events = generate(backend, image_request(path, ONE), asked)
    check_against(models["text"], path, ONE, asked, events)
    with pytest.raises(UnsupportedError, match="'both' changes how images are encoded"):
        generate(backend, image_request(path, ONE, adapter="both"))
    assert len(outputs_of(*generate(backend, request([5, 6], adapter="both")))[0]) == 12
    backend.close()


def test_an_image_that_does_not_fit_its_tokens_or_the_cache_is_refused(seeing, tmp_path):
    path = seeing("gemma4, large")
    backend = open_backend(
        path,
        tmp_path,
        threads=1,
        kv_cache_size=20 * load(path, tmp_path / "model").block_bytes,
        kv_cache_dtype="float32",
    )
    asked = image_request(path, ONE)
    with pytest.raises(ValidationError, match="the prompt has 0 for it"):
        generate(backend, attrs.evolve(asked, token_ids=[5] * len(asked.token_ids)))
    with pytest.raises(ValidationError, match="KV cache is too small for this image"):
        generate(backend, image_request(path, ONE, max_new_tokens=backend.context_length - len(asked.token_ids)))
    backend.close()


@pytest.mark.parametrize("fault", ["no tower", "no room", "another processor"])
def test_a_model_whose_tower_cannot_run_still_reads_text(fault, tmp_path, caplog, monkeypatch):
    path = seeing_checkpoint(tmp_path / "model", "qwen3_5")
    if fault == "no tower":
        tensors = load_file(path / "model.safetensors")
        save_file({name: each for name, each in tensors.items() if "visual" not in name}, path / "model.safetensors")
    elif fault == "no room":
        monkeypatch.setattr("openllm.runners.fused.load.encoder_weight_bytes", lambda *_: WeightBytes(2**50, 2**50))
    else:
        (path / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": "OtherImageProcessor"}))
    with caplog.at_level(logging.WARNING, "openllm"):
        runner = load(path, tmp_path / "cache")
    assert runner.image_reader is None
    assert "reads only this model's text" in caplog.text
    assert len(outputs_of(*run_to_end(engine_of(runner), Job(request([5, 6, 7]))))[0]) == 12
