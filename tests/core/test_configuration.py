"""LLMConfig, and the order of its layers."""

import importlib.util
import json

import pytest

from openllm_core import (
    AutoConfig,
    ForbiddenAttributeError,
    GenerationConfig,
    LLMConfig,
    MissingDependencyError,
    ModelLoadError,
    UnsupportedError,
    ValidationError,
)
from openllm_core.exports import vllm_arguments

FACTS = {"default_id": "acme/rocket-1b", "model_ids": ["acme/rocket-1b"], "architecture": "LlamaForCausalLM"}


class RocketV2Config(LLMConfig):
    __config__ = FACTS | {
        "default_implementation": {"cpu": "ctranslate"},
        "fine_tune_strategies": [{"adapter_type": "lora", "r": 2, "lora_alpha": 4}],
    }
    template = "{system_message} Q: {instruction} A:"
    system_message = "Be brief."
    num_stages: int = LLMConfig.Field(2, description="How many stages.", minimum=1)

    class GenerationConfig:
        top_k = 2
        top_p = 0.2
        min_p = 0.2
        temperature = 0.2
        stop = "Q:"


def checkpoint(path, generation=None, model=None):
    for name, values in (("generation_config.json", generation), ("config.json", model)):
        if values is not None:
            (path / name).write_text(json.dumps(values, indent=1), encoding="utf-8-sig", newline="\r\n")
    return path


def test_each_layer_overrides_those_below_it(tmp_path, monkeypatch):
    names = ["typical_p", "top_k", "top_p", "min_p", "temperature"]
    path = checkpoint(tmp_path, dict.fromkeys(names, 0.1) | {"top_k": 1})
    monkeypatch.setenv("OPENLLM_CONFIG", json.dumps({"generation_config": dict.fromkeys(names[2:], 0.3)}))
    monkeypatch.setenv("OPENLLM_GENERATION_MIN_P", "0.4")
    monkeypatch.setenv("OPENLLM_GENERATION_TEMPERATURE", "0.4")
    config = RocketV2Config(temperature=0.5, top_k=None).with_checkpoint(path)
    assert [config[name] for name in names] == [0.1, 2, 0.3, 0.4, 0.5]
    assert config.generation_config.updated(temperature=0.6).temperature == 0.6


def test_a_neutral_argument_still_beats_the_checkpoint(tmp_path):
    path = checkpoint(tmp_path, {"temperature": 0.6, "repetition_penalty": 1.1})
    config = AutoConfig.from_id("some/model", temperature=1).with_checkpoint(path)
    assert config.generation_config.changed_values() == {"repetition_penalty": 1.1}
    assert config.updated(repetition_penalty=1).generation_config == GenerationConfig()


def test_a_checkpoint_sets_no_length(tmp_path):
    lengths = {"max_length": 20, "max_new_tokens": 2048, "max_time": 1, "min_length": 56, "num_beams": 4}
    path = checkpoint(tmp_path, lengths | {"do_sample": False, "temperature": 0.7, "transformers_version": "4"})
    assert AutoConfig.from_id("some/model").with_checkpoint(path).generation_config == GenerationConfig(temperature=0)


def test_token_ids_come_from_either_file(tmp_path):
    model = {"eos_token_id": 1, "pad_token_id": -1, "text_config": {"bos_token_id": 0}}
    config = AutoConfig.from_id("some/model").with_checkpoint(checkpoint(tmp_path, {"eos_token_id": [5, 6]}, model))
    assert config.generation_config == GenerationConfig(eos_token_id=[5, 6], bos_token_id=0)


def test_a_dumped_config_does_not_erase_the_checkpoints_end_tokens(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENLLM_CONFIG", AutoConfig.from_id("some/model", top_k=5).model_dump_json())
    config = AutoConfig.from_id("some/model").with_checkpoint(checkpoint(tmp_path, {"eos_token_id": [5, 6]}))
    assert config.generation_config == GenerationConfig(top_k=5, eos_token_id=[5, 6])


def test_a_checkpoints_bad_value_is_dropped_but_a_broken_file_is_an_error(tmp_path, caplog):
    config = AutoConfig.from_id("some/model").with_checkpoint(checkpoint(tmp_path, {"temperature": 9, "top_k": 4}))
    assert config.generation_config == GenerationConfig(top_k=4)
    assert "temperature must be" in caplog.text
    (tmp_path / "generation_config.json").write_text("{")
    with pytest.raises(ModelLoadError, match=r"generation_config\.json"):
        config.with_checkpoint(tmp_path)


def test_another_model_gets_nothing_of_the_family():
    config = RocketV2Config(seed=1)
    assert config.for_model_id("ACME/rocket-1b:v2").format_prompt("{x}?") == "Be brief. Q: {x}? A:"
    other = config.for_model_id("someone/rocket-tuned")
    assert (other.generation_config, other.format_prompt("Hi")) == (GenerationConfig(seed=1), "Hi")
    assert (other["start_name"], other.updated(top_k=5)["stop"]) == ("rocket-v2", ())


def test_names_and_lookups():
    config = RocketV2Config()
    keys = ["model_name", "start_name", "service_name", "default_id", "num_stages", "max_tokens"]
    assert [config[key] for key in keys] == [
        "rocket_v2",
        "rocket-v2",
        "llm-rocket-v2-service",
        "acme/rocket-1b",
        2,
        None,
    ]
    assert ("timeout" in config, "colour" in config) == (True, False)
    assert (config.default_implementation("cpu"), AutoConfig.for_model("opt").default_implementation("cpu")) == (
        "ctranslate",
        "pt",
    )


def test_own_fields(monkeypatch):
    monkeypatch.setenv("OPENLLM_ROCKET_V2_NUM_STAGES", "3")
    assert (RocketV2Config().num_stages, RocketV2Config(num_stages="4").num_stages) == (3, 4)
    with pytest.raises(ValidationError, match="num_stages must be a whole number, at least 1"):
        RocketV2Config(num_stages=0)


def test_dumps_come_back():
    config = RocketV2Config(num_stages=3, logit_bias={1: 2})
    assert json.loads(config.model_dump_json()).keys() == {"num_stages", "generation_config"}
    assert RocketV2Config.model_construct_json(config.model_dump_json()) == config
    assert RocketV2Config.model_construct_env(**config.model_dump(flatten=True)) == config
    assert RocketV2Config(**config.model_dump(), top_k=9)["top_k"] == 9
    with pytest.raises(ForbiddenAttributeError):
        config.num_stages = 1


def test_derivate():
    derived = RocketV2Config.model_derivate("BigRocket", default_id="acme/rocket-7b", name_type="lowercase", top_k=7)
    keys = ["start_name", "default_id", "architecture", "top_k", "top_p"]
    assert [derived()[key] for key in keys] == ["bigrocket", "acme/rocket-7b", "LlamaForCausalLM", 7, 0.2]
    assert RocketV2Config()["top_k"] == 2


@pytest.mark.parametrize(
    ("namespace", "message"),
    [
        ({}, "needs a __config__"),
        ({"__config__": {"default_id": "a/b", "model_ids": ["a/b"]}}, "needs 'architecture'"),
        ({"__config__": FACTS | {"require_gpu": True}}, "Did you mean 'requires_gpu'"),
        ({"__config__": FACTS | {"fine_tune_strategies": [{"r": 1}]}}, "adapter_type"),
        ({"__config__": FACTS, "GenerationConfig": type("G", (), {"top_p": 2})}, "top_p must be"),
        ({"__config__": FACTS, "temperature": LLMConfig.Field(1.0)}, "the name is taken"),
    ],
)
def test_a_faulty_family_fails_where_it_is_defined(namespace, message):
    with pytest.raises(ValidationError, match=message):
        type("FaultyConfig", (LLMConfig,), namespace)


@pytest.mark.parametrize("text", ["{", "[1]", '{"top_p": 7}', '{"colour": 1}'])
def test_a_bad_config_variable_is_named(monkeypatch, text):
    monkeypatch.setenv("OPENLLM_CONFIG", text)
    with pytest.raises(ValidationError, match="OPENLLM_CONFIG"):
        RocketV2Config()


def test_to_transformers():
    config = AutoConfig.for_model("generic", max_tokens=4, temperature=0.5, n=2, eos_token_id=2, stop_token_ids=[3])
    theirs = config.to_generation_config()
    assert (theirs.max_new_tokens, theirs.do_sample, theirs.temperature, theirs.top_k) == (4, True, 0.5, 0)
    assert (theirs.num_return_sequences, theirs.eos_token_id) == (2, [2, 3])
    assert config.updated(temperature=0, n=1).to_generation_config().do_sample is False
    with pytest.raises(UnsupportedError, match="presence_penalty"):
        config.updated(presence_penalty=1).to_generation_config()


def test_to_vllm():
    config = AutoConfig.for_model("generic", min_new_tokens=2, eos_token_id=2, stop="x")
    arguments = vllm_arguments(config.generation_config)
    assert [arguments[key] for key in ("max_tokens", "min_tokens", "stop", "stop_token_ids")] == [None, 2, ["x"], [2]]
    with pytest.raises(UnsupportedError, match="typical_p"):
        config.updated(typical_p=0.5).to_sampling_config()
    if importlib.util.find_spec("vllm"):
        assert config.to_sampling_config().min_tokens == 2
    else:
        with pytest.raises(MissingDependencyError, match="pip install vllm"):
            config.to_sampling_config()


def test_fine_tune_configs():
    lora = RocketV2Config().make_fine_tune_config("lora", r=8).to_peft_config()
    assert (lora.r, lora.lora_alpha, lora.task_type, lora.inference_mode) == (8, 4, "CAUSAL_LM", False)
    assert (
        AutoConfig.for_model("flan-t5").make_fine_tune_config("ia3").eval().to_peft_config().task_type == "SEQ_2_SEQ_LM"
    )
    with pytest.raises(ValidationError, match="Did you mean 'lora_alpha'"):
        RocketV2Config().make_fine_tune_config(lora_alfa=1).to_peft_config()
    with pytest.raises(ValidationError, match="adapter_type must be one of"):
        RocketV2Config().make_fine_tune_config("dora")
