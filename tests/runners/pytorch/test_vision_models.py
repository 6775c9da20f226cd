"""A model that also reads images is served for text."""

import pytest
import transformers

from openllm import LLM
from openllm.runners.choose import choose_runner
from tests.support.exactness import SCENARIOS, Harness
from tests.support.models import SMOLLM, checkpoint
from tests.support.vision import tiny_vision_checkpoint

MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}


@pytest.mark.parametrize("runner", ["paged", "plain"])
@pytest.mark.parametrize(("architecture", "settings"), [("mistral3", {}), ("qwen3_vl", MROPE)])
def test_its_logits_are_those_of_transformers(architecture, settings, runner, tmp_path, make_spec):
    folder = tiny_vision_checkpoint(tmp_path / "model", architecture, **settings)
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
    harness = Harness(choose_runner(make_spec(folder, runner=runner), {}).runner, folder, references={None: reference})
    for scenario in SCENARIOS:
        scenario(harness)


def test_it_generates_through_the_library(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(SMOLLM))
    folder = tiny_vision_checkpoint(tmp_path / "model", "qwen3_vl", vocab_size=len(tokenizer), **MROPE)
    tokenizer.save_pretrained(folder)
    prompt = tokenizer("Once upon a time", return_tensors="pt")
    reference = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    expected = reference.generate(**prompt, max_new_tokens=6, do_sample=False)[0, -6:]
    with LLM(str(folder), threads=1) as llm:
        assert llm("Once upon a time", max_new_tokens=6, temperature=0) == tokenizer.decode(expected)
