"""Multimodal and FP8 checkpoints go the whole way through `openllm.LLM` to the fused runner."""

import json
import subprocess
import sys

import pytest
import torch

import openllm
from openllm.backends.preflight import preflight
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import OpenLLMException, UnsupportedError
from tests.support.exactness import reference_model
from tests.support.families import family_checkpoint
from tests.support.models import STORY_PROMPT
from tests.support.vocabularies import BOS_TEMPLATE, save_tokenizer, sentencepiece_bpe
from tests.weights.test_small_floats import fp8_checkpoint

GREEDY = {"max_new_tokens": 24, "temperature": 0, "ignore_eos": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
LIGHT_START = """
import sys, openllm
with openllm.LLM(sys.argv[1]) as llm:
    llm.generate("Once", max_new_tokens=2)
print(sorted({"torch", "transformers"} & sys.modules.keys()))
"""


def with_tokenizer(folder, name, **changes):
    tokenizer = sentencepiece_bpe()
    tokenizer.add_special_tokens(["<pad>", "<mask>"])
    if name.startswith("gemma4, small"):
        changes["vocab_size_per_layer_input"] = tokenizer.get_vocab_size()
    path = family_checkpoint(folder, name, vocab_size=tokenizer.get_vocab_size(), **changes)
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": BOS_TEMPLATE}
    class_name = "GemmaTokenizer" if name.startswith("gemma") else "TokenizersBackend"
    return save_tokenizer(path, tokenizer, tokenizer_class=class_name, **settings)


@pytest.mark.parametrize("name", ["gemma3, multimodal", "gemma4_unified, multimodal", "ministral3, multimodal"])
def test_an_imported_multimodal_checkpoint_writes_what_transformers_writes(name, tmp_path):
    path = with_tokenizer(tmp_path, name, eos_token_id=[2, 7])
    (path / "generation_config.json").unlink()
    text = json.loads((path / "config.json").read_text())["text_config"]
    with openllm.LLM(str(openllm.import_model(str(path)).tag), kv_cache_dtype="float32") as llm:
        output = llm.generate(STORY_PROMPT, **GREEDY)
        assert llm.runner_name == "fused"
        assert {2, 7} <= set(llm.config["eos_token_id"])
        with pytest.raises(OpenLLMException, match=str(text["max_position_embeddings"])):
            llm.generate(" a" * 600, max_new_tokens=1)
    written = output.outputs[0].token_ids
    logits = reference_model(path)(input_ids=torch.tensor([[*output.prompt_token_ids, *written[:-1]]])).logits
    assert logits[0, -len(written) :].argmax(-1).tolist() == written


def test_a_start_imports_neither_torch_nor_transformers(tmp_path):
    command = [sys.executable, "-c", LIGHT_START, with_tokenizer(tmp_path, "gemma4, small, multimodal")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "[]\n"


def test_fp8_can_be_quantised_at_load(tmp_path):
    path, _ = fp8_checkpoint(with_tokenizer(tmp_path / "model", "ministral3, multimodal"), "blocks")
    with openllm.LLM(str(path), quantize="int8") as llm:
        assert len(llm.generate(STORY_PROMPT, **GREEDY).outputs[0].token_ids) == GREEDY["max_new_tokens"]
        assert llm.runner_name == "fused"


@pytest.mark.parametrize("stored", [FP8, {"quant_method": "mxfp4"}], ids=["fp8", "mxfp4"])
@pytest.mark.parametrize(
    ("model_type", "settings", "others"),
    [
        ("gpt_oss", {"runner": "paged"}, ()),
        ("gpt_oss", {"device": "0"}, ()),
        ("gpt_oss", {}, ["device_map"]),
        ("gpt2", {}, ()),
    ],
    ids=str,
)
def test_only_the_fused_runner_quantises_small_floats(stored, model_type, settings, others, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt_oss", "quantization_config": stored}))
    preflight("pt", EngineConfig(quantize="int8", device="cpu"), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, "quantization_config": stored}))
    with pytest.raises(UnsupportedError, match="already quantised"):
        preflight("pt", EngineConfig(quantize="int8", **settings), tmp_path, others)
