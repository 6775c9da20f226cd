"""config.json as people save it: with notes, with YaRN added, and with values of the wrong type."""

import dataclasses
import inspect
import json
import logging
import re
import shutil
import sys

import attrs
import numpy as np
import pytest
import transformers
from transformers import masking_utils, modeling_rope_utils

from openllm.models.config_values import ROPE_PARAMETERS
from openllm.models.families import FAMILIES
from openllm.models.reading import FIELDS, FOREIGN_FIELDS, INERT_FIELDS, read_architecture
from openllm.runners.choose import choose_runner
from openllm.runners.step import Chunk
from openllm_core.exceptions import ModelLoadError, ValidationError
from openllm_core.json_files import clean_folder
from tests.support.backends import open_backend
from tests.support.exactness import Harness, alone
from tests.support.families import family_checkpoint

MULTIMODAL_CLASS = re.compile(
    r"Vision|Audio|Multi[mM]odal|Clippable|ConditionalGen|Classif|PreTrained|\d(Unified|Moe)?Model"
)
RUNNERS = ["fused", "paged", "plain"]


@pytest.fixture
def edited(tiny, tmp_path):
    def edit(architecture, *removed, **changes):
        path = shutil.copytree(tiny(architecture), tmp_path / "model", dirs_exist_ok=True)
        config = json.loads((path / "config.json").read_text()) | changes
        (path / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in removed}))
        return path

    return edit


def warnings_in(caplog):
    return [
        record.message for record in caplog.records if (record.name, record.levelno) == ("openllm", logging.WARNING)
    ]


@pytest.mark.parametrize("model_type", FIELDS)
def test_every_field_that_transformers_reads_is_accounted_for(model_type):
    config_class = transformers.CONFIG_MAPPING[model_type]
    module = sys.modules[transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class].__module__]
    own = {name: each for name, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__}
    of_text = [each for name, each in own.items() if inspect.isclass(each) and not MULTIMODAL_CLASS.search(name)]
    source = "".join(map(inspect.getsource, [*of_text, masking_utils, modeling_rope_utils]))
    read = {a or b for a, b in re.findall(r'config\.([a-z]\w+)\b(?!\()|getattr\([\w.]*config, "([a-z]\w+)"', source)}
    declared = {field.name for field in dataclasses.fields(config_class)}
    # Their attention has no window, though the masks' code offers one to every model.
    unused = {"sliding_window"} if re.match("llama|granite|lfm2|qwen3_5|qwen4", model_type) else set()
    read -= {"json", "default_theta"}  # A file's name, and a constant of the class.
    assert {"hidden_size", "head_dim"} <= read
    assert (read | declared) - {
        *FIELDS[model_type],
        *FAMILIES[model_type].inert,
        *INERT_FIELDS,
        *FOREIGN_FIELDS,
    } == unused


@pytest.mark.parametrize("model_type", FIELDS)
def test_a_field_that_is_left_out_has_the_value_that_transformers_gives_it(model_type):
    saved = json.loads(transformers.CONFIG_MAPPING[model_type]().to_json_string(use_diff=False))
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    bare = {name: saved[name] for name in ("model_type", "max_position_embeddings", *sizes) if name in saved}
    assert attrs.astuple(read_architecture(bare)) == attrs.astuple(read_architecture(saved))


@pytest.mark.parametrize(
    ("name", "removed", "published"),
    [
        (
            "gemma3",
            ("layer_types", "rope_parameters"),
            {"rope_theta": 300.0, "rope_local_base_freq": 20.0, "sliding_window_pattern": 2}
            | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        ),
        ("gemma4, dense", ("per_layer_config",), {"global_head_dim": 24, "num_global_key_value_heads": 1}),
    ],
)
def test_gemmas_configs_as_google_publishes_them(name, removed, published, tmp_path, make_spec):
    file = family_checkpoint(tmp_path / "model", name) / "config.json"
    saved = json.loads(file.read_text())
    assert saved.keys() >= set(removed)
    file.write_text(json.dumps({key: saved[key] for key in saved if key not in removed} | published))
    runner = choose_runner(make_spec(file.parent, runner="fused", kv_cache_dtype="float32"), {}).runner
    alone(Harness(runner, file.parent, tolerance=1e-5))


def test_a_list_of_layers_is_no_longer_than_a_model_can_be():
    config = transformers.CONFIG_MAPPING["qwen3_moe"]().to_dict()
    with pytest.raises(ModelLoadError, match="mlp_only_layers"):
        read_architecture(config | {"mlp_only_layers": [0] * 5000})


def test_every_rope_parameter_that_transformers_reads_is_accounted_for():
    source = inspect.getsource(modeling_rope_utils)
    read = set(re.findall(r'rope_parameters(?:_dict)?(?:\[|\.get\()"(\w+)"', source))
    assert "beta_fast" in read
    assert read <= ROPE_PARAMETERS.keys()


YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}


@pytest.mark.parametrize(
    ("architecture", "notes"),
    [
        ("llama", {"model_name": "unsloth/Llama-3.2-1B", "unsloth_version": "2025.1", "training": {"steps": [1]}}),
        ("phi3", {"full_attn_mod": 1, "interpolate_factor": 1, "auto_map": {"AutoConfig": "configuration.Config"}}),
        ("qwen3", {"attn_factor": 0.87, "rope_scaling": {**YARN, "attn_factor": 0.87}}),
    ],
)
def test_a_field_that_transformers_ignores_is_a_note(architecture, notes, edited, make_spec, caplog):
    path = edited(architecture, **notes)
    chosen = choose_runner(make_spec(path, kv_cache_dtype="float32"), {})
    assert chosen.name == "fused"
    assert not warnings_in(caplog)
    alone(Harness(chosen.runner, path, tolerance=1e-5))


def test_trusted_code_may_read_a_note(edited, make_spec):
    path = edited("llama", scale_emb=12, auto_map={"AutoModel": "modeling.Model"})
    assert "scale_emb" in choose_runner(make_spec(path, trust_remote_code=True), {}).reason


@pytest.mark.parametrize(
    ("architecture", "changes", "reasons"),
    [("llama", {"hidden_act": "mish"}, "paged runner.*mish"), ("bloom", {}, "plain runner.*not fused.*not paged")],
)
def test_a_fall_from_the_fused_runner_is_a_warning_unless_chosen(
    architecture, changes, reasons, edited, make_spec, caplog
):
    path = edited(architecture, **changes)
    name = choose_runner(make_spec(path), {}).name
    choose_runner(make_spec(path, runner=name), {})
    (warning,) = warnings_in(caplog)
    assert re.search(reasons, warning)


@pytest.mark.parametrize("runner", RUNNERS)
def test_yarn_added_as_in_qwens_model_cards_gives_four_times_the_context(runner, edited, make_spec, tmp_path):
    path = edited("qwen2", "rope_parameters", rope_theta=1e4, max_position_embeddings=40, rope_scaling=YARN)
    backend = open_backend(path, tmp_path, runner=runner, max_model_len=128, threads=1)
    assert backend.context_length == 128
    backend.close()
    with pytest.raises(ValidationError, match="at most 128"):
        open_backend(path, tmp_path, runner=runner, max_model_len=129, threads=1)
    spec = make_spec(path, runner=runner, max_model_len=128, kv_cache_dtype="float32")
    harness = Harness(choose_runner(spec, {}).runner, path, tolerance=2e-5)
    sequence = harness.sequence(125, 3)
    harness.step((sequence, 125, 125))
    harness.finish(sequence)


@pytest.mark.parametrize("runner", RUNNERS)
def test_yarn_added_beside_saved_rope_parameters_keeps_their_base(runner, edited, make_spec):
    def logits(path):
        loaded = choose_runner(make_spec(clean_folder(path), runner=runner), {}).runner
        loaded.allocate(1)
        return loaded.run([Chunk(0, list(range(5, 17)), 0, [0], 12, 12)]).copy()

    saved = {"rope_type": "default", "rope_theta": 1e6}
    added = logits(edited("qwen2", rope_parameters=saved, rope_scaling=YARN))
    np.testing.assert_equal(added, logits(edited("qwen2", "rope_parameters", rope_theta=1e6, rope_scaling=YARN)))


@pytest.mark.parametrize(
    ("architecture", "runner", "changes"),
    [
        *(
            ("qwen2", runner, {"hidden_size": 64.0, "vocab_size": "259", "num_hidden_layers": "2", **others})
            for runner, others in [
                ("fused", {"rms_norm_eps": "1e-6", "tie_word_embeddings": "false"}),
                ("fused", {"rope_parameters": {"rope_theta": "10000"}, "max_position_embeddings": 512.0}),
            ]
        ),
    ],
)
def test_a_value_whose_meaning_is_plain_is_read_as_a_clean_one(architecture, runner, changes, edited, tiny, make_spec):
    def outcome(path):
        loaded = choose_runner(make_spec(path, runner=runner), {}).runner
        loaded.allocate(1)
        return loaded.run([Chunk(0, [5, 6, 7], 0, [0], 3, 3)]).copy(), loaded.context_length

    np.testing.assert_equal(outcome(edited(architecture, **changes)), outcome(tiny(architecture)))


@pytest.mark.parametrize("runner", ["auto"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("hidden_size", value) for value in (64.5, "large", [64], True)),
        ("rms_norm_eps", {}),
        ("hidden_act", 3),
        ("layer_types", ["full_attention"]),
        ("rope_parameters", {"rope_theta": "high"}),
    ],
)
def test_any_other_value_is_one_line_that_names_the_file_and_the_field(name, value, runner, edited, make_spec):
    with pytest.raises(ModelLoadError, match=rf"^.*config\.json.*({name}|rope_theta).*$"):
        choose_runner(make_spec(edited("qwen2", **{name: value}), runner=runner), {})
