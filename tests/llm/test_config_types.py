"""A config.json with values of the wrong type, on its way through the store, the tokenizer and transformers."""

import dataclasses
import json
import shutil

import pytest
import transformers

import openllm
from openllm_core.exceptions import ModelLoadError
from openllm_core.model_configs import TYPES_BY_NAME
from tests.support.models import SMOLLM
from tests.support.tiny import tiny_checkpoint


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return {kind: tiny_checkpoint(tmp_path_factory.mktemp(kind), kind, tokenizer=SMOLLM) for kind in ("qwen2", "gpt2")}


def edited(source, target, changes):
    file = shutil.copytree(source, target) / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return target


def reply_of(path, runner):
    with openllm.LLM(str(path), runner=runner, threads=1) as llm:
        return llm("Once upon a time", max_new_tokens=6, temperature=0)


SIZES = {"hidden_size": 64.0, "num_hidden_layers": "2", "max_position_embeddings": 512.0, "eos_token_id": "2"}
OTHERS = {"rms_norm_eps": "1e-6", "tie_word_embeddings": "false", "rope_parameters": {"rope_theta": "10000"}}


@pytest.mark.parametrize(
    ("kind", "runner", "changes"),
    [
        ("qwen2", "fused", SIZES | OTHERS | {"architectures": "Qwen2ForCausalLM"}),
        ("qwen2", "paged", SIZES | OTHERS),
        ("gpt2", "plain", {"n_embd": "64", "n_layer": 2.0}),
    ],
)
def test_a_value_whose_meaning_is_plain_gives_the_clean_reply(kind, runner, changes, clean, tmp_path):
    assert reply_of(edited(clean[kind], tmp_path / "model", changes), runner) == reply_of(clean[kind], runner)


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        *(("qwen2", name, 5) for name in ("model_type", "architectures", "text_config", "tokenizer_class", "auto_map")),
        ("qwen2", "quantization_config", "gptq"),
        ("qwen2", "hidden_size", 64.5),
        *(("gpt2", "n_embd", value) for value in (64.5, "large", [64])),
    ],
)
def test_any_other_is_one_line_that_names_the_file_and_the_field(kind, name, value, clean, tmp_path):
    with pytest.raises(ModelLoadError, match=rf"^.*config\.json.*{name}.*$"):
        reply_of(edited(clean[kind], tmp_path / "model", {name: value}), "auto")


def test_a_name_never_suggests_a_type_that_a_family_would_refuse():
    fields = {
        (field.name, str(field.type))
        for config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        for field in dataclasses.fields(config_class)
    }
    suggested = [
        (name, kind.__name__, declared)
        for name, declared in fields
        for kind, names in TYPES_BY_NAME.items()
        if names.fullmatch(name) and not declared.startswith("list")
    ]
    assert len(suggested) > 100
    assert [each for each in suggested if each[1] not in each[2] and ("float" in each[2] or "str" in each[2])] == []
