"""Fields: conversion, checks and variables."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openllm.settings import ModelSettings, ServerSettings
from openllm_core import EngineConfig, GenerationConfig, UnsupportedError, ValidationError
from openllm_core.family import Family
from openllm_core.settings import fields_of

CLASSES = [GenerationConfig, EngineConfig, ModelSettings, ServerSettings]


@pytest.mark.parametrize(
    ("cls", "keyword", "value", "expected"),
    [
        (GenerationConfig, "max_tokens", "5", {"max_new_tokens": 5}),
        (GenerationConfig, "num_return_sequences", 2.0, {"n": 2}),
        (GenerationConfig, "seed", 2**63 + 1, {"seed": 2**63 + 1}),
        (GenerationConfig, "seed", np.int64(0), {"seed": 0}),
        (GenerationConfig, "temperature", None, {}),
        (GenerationConfig, "temperature", 0, {"temperature": 0.0}),
        (GenerationConfig, "do_sample", False, {"temperature": 0.0}),
        (GenerationConfig, "top_k", -1, {}),
        (GenerationConfig, "stop", '["a"], b', {"stop": ('["a"], b',)}),
        (GenerationConfig, "stop", ["", "\n"], {"stop": ("\n",)}),
        (GenerationConfig, "eos_token_id", 2, {"eos_token_id": (2,)}),
        (GenerationConfig, "stop_token_ids", "1, 2", {"stop_token_ids": (1, 2)}),
        (GenerationConfig, "stop_token_ids", ("1,2", "3"), {"stop_token_ids": (1, 2, 3)}),
        (GenerationConfig, "bad_words_ids", ("1,2", "3"), {"bad_words_ids": ((1, 2), (3,))}),
        (GenerationConfig, "logit_bias", '{"7": -100}', {"logit_bias": {7: -100.0}}),
        (EngineConfig, "kv_cache_size", "2GiB", {"kv_cache_size": 2 * 2**30}),
        (EngineConfig, "kv_cache_size", "1.5 mb", {"kv_cache_size": 1_500_000}),
        (EngineConfig, "torch_dtype", "torch.bfloat16", {"dtype": "bfloat16"}),
        (EngineConfig, "device", ("0,1", 2), {"device": ("0", "1", "2")}),
        (ServerSettings, "workers_per_resource", "1e-1", {"workers_per_resource": 0.1}),
        (ServerSettings, "workers_per_resource", "conserved", {"workers_per_resource": "conserved"}),
    ],
)
def test_accepted(cls, keyword, value, expected):
    config = cls(**{keyword: value})
    assert config.changed_values() == expected
    assert config.changed_fields() == expected.keys()
    assert cls(**json.loads(config.model_dump_json())) == pickle.loads(pickle.dumps(config)) == config


@pytest.mark.parametrize(
    ("cls", "keyword", "values"),
    [
        (GenerationConfig, "temperature", ["warm", float("nan"), "inf", -0.1, 2.1, True, [1], 10**400]),
        (GenerationConfig, "max_new_tokens", [0, 1.5, "1.5", True]),
        (GenerationConfig, "n", [0, 10**6]),
        (GenerationConfig, "stop", [[1], {"a": 1}, [None], ["x"] * 257]),
        (GenerationConfig, "logit_bias", [{"a": 1}, {1: 101}, {-1: 1}, [1], "{"]),
        (GenerationConfig, "bad_words_ids", [[[]], [[-1]]]),
        (GenerationConfig, "ignore_eos", ["maybe", 2]),
        (EngineConfig, "runner", ["fast"]),
        (EngineConfig, "kv_cache_size", ["lots", "-1GiB", 0]),
        (ServerSettings, "workers_per_resource", ["0", "nan", "-1", "many"]),
        (ServerSettings, "port", [65536, "http"]),
        (ServerSettings, "api_key", ["", [" "]]),
        (ModelSettings, "adapter_map", [["a/x:n", "b/y:n"], ["a/x", "a/x"], [""], {"a/x": 1}]),
    ],
)
def test_refused_by_name(cls, keyword, values):
    for value in values:
        with pytest.raises(ValidationError) as caught:
            cls(**{keyword: value})
        assert caught.value.param == keyword


@pytest.mark.parametrize(
    "values", [{"n": 3, "best_of": 2}, {"n": 3, "num_beams": 2}, {"min_new_tokens": 6, "max_new_tokens": 5}]
)
def test_contradictions(values):
    with pytest.raises(ValidationError, match="must be at"):
        GenerationConfig(**values)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(keyword=st.sampled_from(sorted(GenerationConfig.keywords())), value=JSON)
def test_any_json_is_accepted_for_good_or_refused_in_one_line(keyword, value):
    try:
        config = GenerationConfig(**{keyword: value})
    except ValidationError as error:
        assert "\n" not in str(error)
        assert error.param == keyword
    else:
        assert GenerationConfig(**json.loads(config.model_dump_json())) == config


def test_a_typo_gets_a_suggestion():
    with pytest.raises(ValidationError, match="Did you mean 'temperature'") as caught:
        GenerationConfig().updated(temprature=0)
    assert caught.value.param == "temprature"


def test_updated_keeps_the_rest_and_none_is_unset():
    base = GenerationConfig(top_k=3, max_new_tokens=5)
    assert base.updated(top_k=None, max_tokens=7, top_p=0.5) == GenerationConfig(top_k=3, max_new_tokens=7, top_p=0.5)
    assert base.updated(top_k=0).changed_fields() == {"max_new_tokens"}
    assert base.updated(max_tokens=9, **base.model_dump()).max_new_tokens == 9


def test_retired_fields_pass_only_when_neutral():
    assert GenerationConfig(num_beam_groups=1, use_cache=True, diversity_penalty=0.0) == GenerationConfig()
    with pytest.raises(UnsupportedError, match="diversity_penalty is not supported"):
        GenerationConfig(diversity_penalty=0.5)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (("org/sql", "other/sql"), {"org/sql": "sql", "other/sql": "sql-2"}),
        (("org/sql", "./mine/:sql"), {"org/sql": "sql-2", "./mine/": "sql"}),
        ((r"C:\adapters\a",), {r"C:\adapters\a": "a"}),
        ((r"C:\adapters\a:b",), {r"C:\adapters\a": "b"}),
        ("org/lora:v2:new", {"org/lora:v2": "new"}),
        ('{"org/a": null, "org/b": "x"}', {"org/a": "a", "org/b": "x"}),
    ],
)
def test_adapter_names(given, expected):
    assert ModelSettings(adapter_map=given).adapter_map == expected


@pytest.mark.parametrize(
    ("cls", "variable", "text", "expected"),
    [
        (ServerSettings, "OPENLLM_CORS", "0", {}),
        (ServerSettings, "OPENLLM_CORS", "false", {}),
        (ServerSettings, "OPENLLM_CORS", "", {}),
        (ServerSettings, "OPENLLM_CORS", "True\r", {"cors": True}),
        (ServerSettings, "OPENLLM_PORT", "tcp://127.0.0.1:3000", {}),
        (ServerSettings, "OPENLLM_PORT", "8000", {"port": 8000}),
        (ServerSettings, "OPENLLM_API_KEY", "a,b", {"api_key": ("a,b",)}),
        (ServerSettings, "OPENLLM_API_KEY", '["a", "b"]', {"api_key": ("a", "b")}),
        (ServerSettings, "OPENLLM_DEBUG", "1", {"debug": True}),
        (ModelSettings, "OPENLLM_MODEL_ID", "org/model\r", {"model_id": "org/model"}),
        (ModelSettings, "OPENLLM_SERIALIZATION", "legacy", {"serialisation": "legacy"}),
        (ModelSettings, "OPENLLM_ADAPTER_MAP", '{"org/a": "x"}', {"adapter_map": {"org/a": "x"}}),
        (EngineConfig, "OPENLLM_QUANTIZE", "int8", {"quantize": "int8"}),
        (EngineConfig, "OPENLLM_DTYPE", "float16", {"dtype": "float16"}),
        (GenerationConfig, "OPENLLM_GENERATION_STOP", "[INST]", {"stop": ("[INST]",)}),
        (GenerationConfig, "OPENLLM_GENERATION_STOP", "[1]", {"stop": ("[1]",)}),
    ],
)
def test_variables(monkeypatch, cls, variable, text, expected):
    monkeypatch.setenv(variable, text)
    assert cls.from_env().changed_values() == expected


def test_a_bad_variable_is_named_unless_an_argument_replaces_it(monkeypatch):
    monkeypatch.setenv("OPENLLM_CORS", "maybe")
    with pytest.raises(ValidationError, match="OPENLLM_CORS must be true or false, not 'maybe'"):
        ServerSettings.from_env(cors=None)
    assert ServerSettings.from_env(cors=False).cors is False


def test_a_misspelt_variable_is_reported(monkeypatch, caplog):
    monkeypatch.setenv("OPENLLM_GENERATION_MAX_TOKENS", "5")
    assert GenerationConfig.from_env() == GenerationConfig()
    assert "Did you mean 'OPENLLM_GENERATION_MAX_NEW_TOKENS'" in caplog.text


def test_a_key_is_never_shown():
    assert "s3cret" not in repr(ServerSettings(api_key="s3cret"))
    with pytest.raises(ValidationError) as caught:
        ServerSettings(api_key=["s3cret", 1])
    assert "s3cret" not in str(caught.value)


def test_fields_are_documented_and_do_not_collide():
    assert all(field.description.endswith(".") for cls in [*CLASSES, Family] for field in fields_of(cls).values())
    fields = [field for cls in CLASSES for field in fields_of(cls).values()]
    names = [name for field in fields for name in (field.name, *field.aliases, *field.flags, *field.variables)]
    assert len(names) == len(set(names))
