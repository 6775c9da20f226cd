"""Real checkpoints: conversion, dtypes and encoder-decoders."""

import subprocess
import sys

import pytest

from openllm import LLM
from openllm_core.exceptions import ContextLengthError, ModelLoadError, UnsupportedError, ValidationError
from tests.support.checkout import run
from tests.support.models import FLAN_T5, SMOLLM, STORY_PROMPT
from tests.support.quantized import rewrite
from tests.support.tiny import tiny_checkpoint

QUESTIONS = ["Translate to German: The house is wonderful.", "What colour is the sky?", "Say yes. " * 400]
GENERATE = """
import openllm, sys
openllm.LLM(sys.argv[1], backend="ctranslate", dtype=sys.argv[2]).generate("a", max_new_tokens=1)
print("torch" in sys.modules or "transformers" in sys.modules)
"""


@pytest.fixture(scope="module")
def t5():
    with LLM(FLAN_T5, backend="ctranslate", max_model_len=2048, temperature=0, max_new_tokens=12) as llm:
        yield llm


@pytest.mark.parametrize("fields", [{}, {"temperature": 1, "seed": 1, "repetition_penalty": 1.5}], ids=str)
def test_an_encoder_decoder_answers_as_on_pt(t5, fields):
    with LLM(FLAN_T5, max_model_len=2048, temperature=0, max_new_tokens=12) as reference:
        expected = [result.outputs for result in reference.generate_batch(QUESTIONS, **fields)]
    assert [result.outputs for result in t5.generate_batch(QUESTIONS, **fields)] == expected
    assert (
        "".join(delta.outputs[0].text for delta in t5.generate_iterator(QUESTIONS[0], **fields)) == expected[0][0].text
    )


def test_what_an_encoder_cannot_take_is_refused(t5):
    with pytest.raises(ValidationError, match="empty"):
        t5.generate("")
    with pytest.raises(ContextLengthError):
        t5.generate("word " * 3000)


@pytest.mark.parametrize("fields", [{"num_beams": 2}, {"prompt_logprobs": 1}], ids=str)
def test_a_field_that_it_lacks_is_refused_by_name(t5, fields):
    with pytest.raises(UnsupportedError) as caught:
        t5.generate("Hello", **fields)
    assert [caught.value.param] == list(fields)


@pytest.mark.parametrize("settings", [{"dtype": "int8"}, {"dtype": "int8_float32"}, {"quantize": "int8"}], ids=str)
def test_int8(settings):
    with LLM(SMOLLM, backend="ctranslate", temperature=0, **settings) as llm:
        assert llm.generate(STORY_PROMPT, max_new_tokens=1).outputs[0].text == ","
        assert llm.model.compute_type == "int8_float32"


@pytest.mark.parametrize("settings", [{"dtype": "int8_float16"}, {"dtype": "float32", "quantize": "int8"}], ids=str)
def test_a_dtype_is_never_swapped_for_another(settings):
    with pytest.raises(UnsupportedError, match="int8_float32") as caught:
        LLM(SMOLLM, backend="ctranslate", device="cpu", **settings).load()
    assert caught.value.param == "dtype"


def test_one_conversion_serves_every_process_and_dtype(tmp_path):
    folder = str(tiny_checkpoint(tmp_path, "llama", tokenizer=SMOLLM))
    command = [sys.executable, "-c", GENERATE, folder]
    rivals = [subprocess.Popen([*command, "float32"], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    assert sorted(rival.communicate()[0] for rival in rivals) == ["False\n", "True\n"]
    assert run(*command, "int8").stdout == "False\n"
    stored = LLM(folder).ensure_pretrained_exists()
    assert len(list(stored.files.cache_dir.glob("*/model.bin"))) == 1
    assert stored.derived_size > 0


def test_a_failed_conversion_leaves_nothing_behind(tmp_path):
    folder = tiny_checkpoint(tmp_path, "llama", tokenizer=SMOLLM)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"num_hidden_layers": 2', '"num_hidden_layers": 3'))
    llm = LLM(str(folder), backend="ctranslate")
    with pytest.raises(ModelLoadError, match="lacks"):
        llm.load()
    assert llm.ensure_pretrained_exists().derived_size == 0


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_weight_that_is_not_finite_is_refused(quantize, tiny):
    path = tiny("llama")
    rewrite(path, lambda tensors: tensors["model.layers.1.mlp.down_proj.weight"].put(21, float("nan")))
    with pytest.raises(ModelLoadError, match=r"down_proj\.weight is not finite"):
        LLM(str(path), backend="ctranslate", quantize=quantize).generate([5, 6], max_new_tokens=2)
