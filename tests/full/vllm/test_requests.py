"""One engine with a tiny model and two adapters. Our own engine says what each setting means."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import attrs
import jsonschema
import numpy as np
import psutil
import pytest

from openllm_core.exceptions import GenerationError, NotFoundError, OverloadedError, UnsupportedError, ValidationError
from tests.full.vllm.processes import family_below, wait_until_gone
from tests.support.backends import complete, generate, open_backend, outputs_of, request, tokenizer_of
from tests.support.constraints import AMBIGUOUS, chained_rules, grammar, regex, schema
from tests.support.exactness import reference_logits, reference_model
from tests.support.models import SMOLLM
from tests.support.server import eventually
from tests.support.tiny import tiny_adapter

PROMPT = [504, 1010, 77, 3000, 1010, 77, 9, 41000]
EOS, TURN_END = 2, 5
DIGITS, WORDS = regex(r"[0-9]{2,}"), regex("[a-z ]+")
SCHEMA = {"properties": {"a": {"enum": ["é", 1]}, "b": {"type": "boolean"}}, "type": "object", "required": ["a", "b"]}
BLOCK_BYTES = 128 * 2 * 2 * 2 * 32 * 4


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    options = {"wide": {"r": 20, "use_rslora": True}, "narrow": {"target_modules": ["q_proj", "v_proj"], "seed": 1}}
    return {name: tiny_adapter(tmp_path_factory.mktemp(name), tiny, **each) for name, each in options.items()}


@pytest.fixture(scope="module")
def backend(tiny, adapters, tmp_path_factory):
    settings = {"max_num_seqs": 4, "max_queue": 4, "kv_cache_size": 6 * BLOCK_BYTES}
    opened = open_backend(tiny, tmp_path_factory.mktemp("cache"), name="vllm", adapters=adapters, **settings)
    with closing(opened):
        yield opened


@pytest.fixture(scope="module")
def ours(tiny, tmp_path_factory):
    with closing(open_backend(tiny, tmp_path_factory.mktemp("cache"), runner="plain")) as opened:
        yield opened


def result_of(backend, **fields):
    (events,) = generate(backend, request(PROMPT, **{"eos_token_id": [EOS]} | fields))
    return outputs_of(events), [event.finish_reason for event in events if event.finish_reason]


def is_idle(backend):
    stats = backend.stats()
    return stats.num_running == stats.num_waiting == stats.num_used_blocks == 0


LIKES = {77: 9.0, 600: 9.5, 700: 10.0}


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"n": 2},
        {"max_time": 1e-9},
        {"temperature": 1e-6},
        {"temperature": 2, "top_p": 0},
        {"temperature": 2, "top_k": 1},
        {"temperature": 2, "min_p": 1, "top_k": 2**70},
        {"logit_bias": LIKES, "repetition_penalty": 1.4},
        {"logit_bias": LIKES, "presence_penalty": 2},
        {"logit_bias": LIKES, "frequency_penalty": 1.5},
        {"logit_bias": LIKES, "suppress_tokens": [700, 600]},
        {"logit_bias": {EOS: 100}},
        {"logit_bias": {EOS: 100}, "eos_token_id": [5]},
        {"logit_bias": {EOS: 100}, "min_length": len(PROMPT) + 2},
        {"logit_bias": {EOS: 100}, "min_length": 400},
        {"logit_bias": {EOS: 100}, "min_length": 400, "min_new_tokens": 1},
        {"logit_bias": {EOS: 100}, "min_new_tokens": 3, "ignore_eos": True},
        {"logit_bias": {700: 100}, "stop_token_ids": [700], "min_new_tokens": 2},
        {"logit_bias": {700: 100}, "stop_token_ids": [700], "ignore_eos": True},
        {"logit_bias": {EOS: 100}, "constraint": DIGITS},
        {"logit_bias": {TURN_END: 100}, "constraint": WORDS, "eos_token_id": [EOS, TURN_END]},
        {"logit_bias": {EOS: 100}, "constraint": WORDS, "eos_token_id": [EOS, TURN_END]},
        {"logit_bias": {TURN_END: 100}, "constraint": WORDS, "eos_token_id": [TURN_END]},
        {"logit_bias": {EOS: 100}, "constraint": WORDS, "eos_token_id": [TURN_END]},
        {"logit_bias": {TURN_END: 100}, "constraint": schema({"type": "integer"}), "eos_token_id": [EOS, TURN_END]},
        {"constraint": grammar('root ::= [a-c]+ "c" [!?]'), "logit_bias": {83: 50, 17: 100}},
        {"constraint": grammar('start: /[a-c]{3}/ <|im_start|> "x"')},
        {"constraint": schema(True)},
    ],
    ids=str,
)
def test_a_setting_means_what_it_means_on_pt(backend, ours, fields):
    assert result_of(backend, **fields) == result_of(ours, **fields)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"temperature": 0.005}, "temperature"),
        ({"temperature": 1, "min_p": 0.1, "top_p": 0.9}, "min_p"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias"),
        ({"stop_token_ids": list(range(200))}, "stop_token_ids"),
        ({"constraint": DIGITS, "logprobs": 1}, "logprobs"),
        ({"constraint": DIGITS, "ignore_eos": True}, "ignore_eos"),
        ({"min_new_tokens": 2, "eos_token_id": [5]}, "eos_token_id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_mean_something_else_is_refused(backend, fields, param):
    with pytest.raises(UnsupportedError) as caught:
        asyncio.run(backend.submit(request(PROMPT, **{"eos_token_id": [EOS]} | fields)))
    assert caught.value.param == param
    eventually(lambda: is_idle(backend))


def test_bad_requests_leave_the_engine_well(backend):
    with pytest.raises(NotFoundError):
        result_of(backend, adapter="unknown")
    with pytest.raises(ValidationError, match="cannot be enforced"):
        result_of(backend, constraint=regex("("))
    with pytest.raises(ValidationError, match="nests too deeply"):
        result_of(backend, constraint=chained_rules(4000))
    with pytest.raises(ValidationError, match="hold vLLM up"):
        result_of(backend, constraint=grammar("start: " + " | ".join(f"/\\w{{{n}}}x/" for n in range(900))), n=8)
    assert result_of(backend)[1] == ["length"]


def text_of(backend, constraint, **fields):
    [token_ids], reasons = result_of(backend, constraint=constraint, max_new_tokens=60, **fields)
    assert reasons == ["stop"]
    return tokenizer_of(SMOLLM).decode(token_ids, skip_special_tokens=False).removesuffix("<|im_end|>")


def test_constraints_are_read_as_on_pt(backend):
    assert text_of(backend, regex(r"a<\|im_start\|>")) == "a<|im_start|>"
    assert text_of(backend, grammar('root ::= start\nstart ::= "caf\\u00e9de"')) == "caféde"
    int64 = {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}
    for source in (int64, SCHEMA | {"additionalProperties": False}):
        jsonschema.validate(json.loads(text_of(backend, schema(source))), source)


def test_fixed_text_of_any_length_leaves_the_engine_well(backend):
    endless = regex("x|y((a{9999}){9999}){9999}")
    assert result_of(backend, constraint=endless, suppress_tokens=tokenizer_of(SMOLLM).encode("x").ids)[1] == ["length"]


@pytest.mark.parametrize("constraint", [AMBIGUOUS, regex(r"(\w+\s?){1,500}")], ids=["grammar", "regex"])
def test_a_limit_within_a_reply_is_a_refusal_and_not_an_end(backend, constraint):
    with pytest.raises(ValidationError, match="cannot be enforced"):
        result_of(backend, constraint=constraint, max_new_tokens=400, logit_bias={EOS: -100}, temperature=1, seed=0)


def test_the_masks_of_all_choices_count_together(backend):
    fields = {"max_new_tokens": 400, "logit_bias": {EOS: -100}, "temperature": 1, "n": 4}
    with pytest.raises(ValidationError, match="hold vLLM up"):
        result_of(backend, constraint=grammar("start: s\ns: s s | /[a-z ]/"), **fields)


def test_only_requests_with_one_salt_share_a_prefix(backend):
    def num_cached(salt):
        (events,) = generate(backend, attrs.evolve(request(list(range(900, 1040)), max_new_tokens=1), cache_salt=salt))
        return events[0].num_cached_tokens

    assert [num_cached(salt) for salt in (b"\xff", b"b", b"", b"\xff", b"")] == [0, 0, 0, 128, 128]


def test_every_seed_counts(backend):
    seeds = [-(2**63), -1, 0, 1, 2**64 - 1]
    first, again = ([complete(backend, PROMPT, temperature=1, n=2, seed=seed) for seed in seeds] for _ in range(2))
    assert first == again
    assert len({tuple(choice) for choices in first for choice in choices}) == 2 * len(seeds)


def test_each_adapter_of_a_batch_has_the_logprobs_of_peft(backend, tiny, adapters):
    names = [None, *adapters]
    fields = {"logprobs": 100, "prompt_logprobs": 2, "max_new_tokens": 4, "temperature": 1.5, "presence_penalty": 1}
    replies = generate(backend, *(request(PROMPT, adapter=name, **fields) for name in names))
    for name, events in zip(names, replies, strict=True):
        token_ids = PROMPT + outputs_of(events)[0]
        logits = reference_logits(reference_model(tiny, adapters.get(name)), token_ids, len(PROMPT))
        expected = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
        nothing, *rows = [*events[0].prompt_logprobs, *(row for event in events for row in event.logprobs)]
        assert nothing is None
        for position, (row, token_id) in enumerate(zip(rows, token_ids[1:], strict=True)):
            assert next(iter(row)) == expected[position].argmax()
            assert len(row.keys() - {token_id}) - (2 if position < len(PROMPT) - 1 else 100) in (-1, 0)
            assert [row[token_id], *row.values()] == pytest.approx(expected[position, [token_id, *row]], abs=2e-3)
    assert len({events[0].prompt_logprobs[-1][PROMPT[-1]] for events in replies}) == len(names)


def test_any_thread_and_any_event_loop_may_call(backend):
    prompts = [[number + 10, *PROMPT] for number in range(4)]
    with ThreadPoolExecutor(len(prompts)) as pool:
        together = list(pool.map(lambda prompt: complete(backend, prompt), prompts))
    assert together == [complete(backend, prompt) for prompt in prompts]
    stream = asyncio.run(backend.submit(request(prompts[0])))
    assert asyncio.run(anext(stream)).token_ids[0] == together[0][0][0]
    asyncio.run(stream.aclose())


def test_the_queue_is_bounded_and_an_abort_frees_it(backend):
    async def run():
        full = await backend.submit(request(PROMPT, n=8, max_new_tokens=500))
        with pytest.raises(OverloadedError):
            await backend.submit(request(PROMPT))
        await anext(full)
        stats = backend.stats()
        await full.aclose()
        return stats

    eventually(lambda: is_idle(backend))
    stats = asyncio.run(run())
    assert 0 < stats.num_running <= 4
    assert stats.num_running + stats.num_waiting == 8
    assert 0 < stats.num_used_blocks <= stats.num_blocks == 6
    eventually(lambda: is_idle(backend))


def test_one_choice_stops_and_the_other_goes_on(backend):
    async def run():
        stream = await backend.submit(request(PROMPT, n=2, max_new_tokens=20))
        stream.stop(0)
        return [event async for event in stream]

    assert outputs_of(asyncio.run(run())) == complete(backend, PROMPT, max_new_tokens=20)


def test_a_caller_who_gives_up_at_once_leaves_nothing(backend):
    async def run():
        submitting = asyncio.create_task(backend.submit(request(PROMPT, max_new_tokens=500)))
        await asyncio.sleep(0)
        submitting.cancel()
        await asyncio.wait([submitting])

    asyncio.run(run())
    eventually(lambda: is_idle(backend))
    assert backend.stats().healthy


def test_preemption_is_counted_and_changes_no_token(backend, ours):
    requests = [request(list(range(start, start + 120)), max_new_tokens=40) for start in (100, 300, 500, 700)]
    before = backend.stats().num_preemptions
    assert list(map(outputs_of, generate(backend, *requests))) == list(map(outputs_of, generate(ours, *requests)))
    assert backend.stats().num_preemptions > before


def test_a_dead_engine_fails_its_requests_and_says_so(backend):
    """It comes last, since the backend is of no use afterwards."""
    family = family_below(psutil.Process())

    async def run():
        stream = await backend.submit(request(PROMPT, n=8, max_new_tokens=500))
        (core,) = [process for process in family if "EngineCore" in " ".join(process.cmdline())]
        core.kill()
        return [event async for event in stream]

    with pytest.raises(GenerationError, match="vLLM"):
        asyncio.run(run())
    eventually(lambda: not backend.stats().healthy)
    wait_until_gone(family)
    with pytest.raises(GenerationError, match="restart"):
        result_of(backend)
