"""Finding families, ours and those of other packages."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import pytest

import openllm_core
from openllm_core import CONFIG_MAPPING, AutoConfig, NotFoundError, ValidationError
from openllm_core.auto import ConfigMapping

FAMILIES = """baichuan chatglm dolly-v2 falcon flan-t5 gemma gemma4 generic gpt-neox gpt-oss gpt2 granite llama
mistral mixtral mpt opt phi qwen qwen3.5 smollm stablelm starcoder yi"""


def test_the_families():
    assert list(CONFIG_MAPPING) == FAMILIES.split()
    for name in CONFIG_MAPPING:
        config = AutoConfig.for_model(name)
        assert AutoConfig.for_model(config["model_name"]) == config
        assert config["default_id"] in config["model_ids"]
        assert (config["max_new_tokens"], config["max_time"]) == (None, None), "no family cuts a reply short"


@pytest.mark.parametrize(
    ("model_id", "family"),
    [
        ("google/flan-t5-small", "flan-t5"),
        ("eleutherai/PYTHIA-70m:step1000", "gpt-neox"),
        ("dolly_v2", "dolly-v2"),
        ("someone/dolly-v2-3b-tuned", "generic"),
        ("./llama", "generic"),
        (None, "smollm"),
    ],
)
def test_from_id(model_id, family):
    config = AutoConfig.from_id(model_id, top_k=3)
    assert (config["start_name"], config["top_k"]) == (family, 3)


def test_a_family_name_with_another_model():
    assert AutoConfig.for_model("dolly-v2").format_prompt("Hi").endswith("### Instruction:\nHi\n\n### Response:\n")
    other = AutoConfig.for_model("dolly-v2", model_id="EleutherAI/pythia-70m")
    assert (other.template, other.generation_config.changed_fields()) == (None, frozenset())


def test_an_unknown_family():
    with pytest.raises(NotFoundError, match="Did you mean 'mistral'"):
        AutoConfig.for_model("mistrall")
    with pytest.raises(NotFoundError, match="The families are baichuan, "):
        AutoConfig.for_model("bert")


def test_register():
    mapping, family = ConfigMapping(), CONFIG_MAPPING["opt"].model_derivate("MyOpt")
    mapping.register("my_opt", family)
    assert mapping["my-opt"] is family
    with pytest.raises(ValidationError, match="already"):
        mapping.register("opt", family)
    with pytest.raises(ValidationError, match="subclass of LLMConfig"):
        mapping.register("other", dict)


PLUGIN = """
from openllm_core import LLMConfig

class RocketConfig(LLMConfig):
    __config__ = {"default_id": "acme/rocket", "model_ids": ["acme/rocket"], "architecture": "LlamaForCausalLM"}

    class GenerationConfig:
        top_k = 7
"""
PROBE = """
import importlib.util, json, sys
sys.path.insert(0, sys.argv[1])
from openllm_core import AutoConfig
found = [AutoConfig.for_model("rocket")["top_k"], AutoConfig.from_id("acme/rocket")["start_name"]]
print(json.dumps([*found, [name for name in ("openllm", "torch", "bentoml") if importlib.util.find_spec(name)]]))
"""


def test_a_package_adds_a_family_with_only_core_installed(tmp_path):
    (tmp_path / "openllm_core").symlink_to(Path(openllm_core.__file__).parent)
    for name in ("attrs", "cattrs", "typing_extensions"):
        distribution = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in distribution.files if file.suffix == ".py"}:
            (tmp_path / top).symlink_to(distribution.locate_file(top))
    (tmp_path / "rocket.py").write_text(PLUGIN)
    metadata = tmp_path / "rocket-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: rocket\nVersion: 1.0\n")
    (metadata / "entry_points.txt").write_text(
        "[openllm.families]\nbroken = gone:Config\nrocket = rocket:RocketConfig\n"
    )
    result = subprocess.run([sys.executable, "-I", "-S", "-c", PROBE, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == [7, "rocket", []]
    assert "Ignoring the family 'broken'" in result.stderr
