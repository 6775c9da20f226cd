"""The pt backend on real checkpoints, against transformers in float32."""

import asyncio
import subprocess
import sys

import pytest
import torch

from openllm_core.exceptions import NotFoundError, UnsupportedError
from tests.support.backends import complete, generate, outputs_of, request, tokenizer_of
from tests.support.models import FLAN_T5, SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint

STORY = [6403, 1980, 253, 655]
QUESTION = "<|im_start|>user\nSay hello.<|im_end|>\n<|im_start|>assistant\n"


def encode(text, model_id=SMOLLM):
    return tokenizer_of(model_id).encode(text).ids


def by_transformers(backend, prompt, eos_token_id, **fields):
    """Each returned sequence's new tokens, up to and with its end token."""
    ids = torch.tensor([prompt])
    rows = backend.model.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, eos_token_id=eos_token_id, **fields
    )
    outputs = rows[:, 1 if backend.model.config.is_encoder_decoder else len(prompt) :].tolist()
    return [row[: row.index(eos_token_id) + 1] if eos_token_id in row else row for row in outputs]


def test_the_reference_text(smollm):
    assert (smollm.runner_name, smollm.context_length, smollm.vocab_size) == ("fused", 8192, 49152)
    assert encode(STORY_PROMPT) == STORY
    (events,) = generate(smollm, request(STORY))
    assert tokenizer_of(SMOLLM).decode(*outputs_of(events)) == STORY_GREEDY
    assert [event.finish_reason for event in events] == [None] * (len(events) - 1) + ["length"]


def test_the_fused_path_imports_neither_torch_nor_transformers(smollm, tmp_path):
    script = """
import sys
from pathlib import Path
from tests.support.backends import complete, open_backend
backend = open_backend(Path(sys.argv[1]), Path(sys.argv[2]))
print(complete(backend, [6403], max_new_tokens=1), {"torch", "transformers"} & sys.modules.keys())
"""  # It also leaves the backend open, which must not trouble the exit.
    result = subprocess.run(
        [sys.executable, "-c", script, checkpoint(SMOLLM), tmp_path], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == f"{complete(smollm, [6403], max_new_tokens=1)} set()\n"


def test_each_request_in_a_batch_obeys_only_its_own_settings(smollm):
    requests = [request(STORY), request(STORY, temperature=2, seed=1), request(STORY, logit_bias={1000: 100})]
    together = [outputs_of(events) for events in generate(smollm, *requests)]
    assert together == [outputs_of(*generate(smollm, each)) for each in requests]
    assert together[0] != together[1]
    assert together[2] == [[1000] * 12]


def test_seeded_choices_differ_and_repeat(smollm):
    first, second = (complete(smollm, STORY, n=4, seed=7, temperature=1, max_new_tokens=6) for _ in range(2))
    assert first == second
    assert len(set(map(tuple, first))) == 4


def test_logprobs_are_those_of_the_raw_distribution(smollm):
    prompt = encode("The quick brown fox jumps over the lazy dog. " * 4)
    generate(smollm, request(prompt, max_new_tokens=1))  # a cached prefix must not hide any position
    fields = {"temperature": 1.5, "top_k": 5, "repetition_penalty": 2, "seed": 0, "max_new_tokens": 4}
    (events,) = generate(smollm, request(prompt, logprobs=2, prompt_logprobs=2, **fields))
    tokens = prompt + outputs_of(events)[0]
    got = events[0].prompt_logprobs + [each for event in events for each in event.logprobs]
    with torch.inference_mode():
        expected = smollm.model(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
    assert got[0] is None
    for logprobs, row, token in zip(got[1:], expected, tokens[1:], strict=True):
        assert logprobs == pytest.approx({i: float(row[i]) for i in [*row.topk(2).indices.tolist(), token]}, abs=2e-3)


@pytest.mark.parametrize(
    ("text", "fields"),
    [
        (STORY_PROMPT, {"repetition_penalty": 1.2, "no_repeat_ngram_size": 2, "bad_words_ids": [[339, 436]]}),
        (QUESTION, {"min_new_tokens": 14}),
        (STORY_PROMPT, {"num_beams": 3, "num_return_sequences": 3, "no_repeat_ngram_size": 2}),
        (QUESTION, {"num_beams": 3, "num_return_sequences": 2, "length_penalty": 0.0}),
    ],
)
def test_a_decoder_equals_transformers(smollm, text, fields):
    arguments = {"eos_token_id": 2, "max_new_tokens": 16, **fields}
    assert complete(smollm, encode(text), **arguments) == by_transformers(smollm, encode(text), **arguments)


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1, "min_length": 13},
        {"num_beams": 3, "num_return_sequences": 2, "early_stopping": True},
    ],
)
def test_an_encoder_decoder_equals_transformers(flan, fields):
    prompt = encode("Repeat: the house is small, the house is old.", FLAN_T5)
    arguments = {"eos_token_id": 1, "max_new_tokens": 16, **fields}
    assert complete(flan, prompt, **arguments) == by_transformers(flan, prompt, **arguments)


def test_an_encoder_decoder_has_a_context_for_each_side_and_no_prompt_logprobs(flan):
    assert flan.runner_name == "plain"
    assert complete(flan, [100] * 20, max_new_tokens=flan.context_length, max_time=1e-9)
    assert "prompt_logprobs" not in flan.capabilities
    with pytest.raises(UnsupportedError, match="prompt_logprobs"):
        complete(flan, [100, 1], prompt_logprobs=1)


def test_an_unknown_adapter_is_refused_at_submit(smollm):
    with pytest.raises(NotFoundError):
        asyncio.run(smollm.submit(request([1], adapter="absent")))


def test_a_hang_up_stops_the_work_and_frees_its_blocks(smollm):
    async def hang_up():
        stream = await smollm.submit(request(STORY, max_new_tokens=8000))
        await anext(stream)
        await stream.aclose()

    asyncio.run(hang_up())
    complete(smollm, STORY, max_new_tokens=1)  # commands are obeyed in order, so the hang-up has been heard
    stats = smollm.stats()
    assert (stats.num_running, stats.num_waiting, stats.num_used_blocks) == (0, 0, 0)


def test_prompt_lookup_copies_a_text_in_few_steps(smollm):
    passage = encode(" The committee met on Tuesday to discuss a bridge, two ferries and the price of smoked herring.")
    (events,) = generate(smollm, request(passage * 3 + passage[:4], max_new_tokens=len(passage)))
    assert outputs_of(events) == [passage[4:] + passage[:4]]
    assert len(events) < len(passage) / 2
