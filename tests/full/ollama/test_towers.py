"""Models that see go through Ollama's own converter, which puts the tower among the model's tensors."""

import json
import shutil

import pytest

from openllm import store
from tests.full.ollama.test_folder import create, home  # noqa: F401
from tests.support.mmproj import convertible_checkpoint, text_error, tower_error


def as_published(config):
    """The converter has Gemma 3's heads by its depth, or else from the outermost fields."""
    heads = {name: config["text_config"][name] for name in ("num_attention_heads", "num_key_value_heads")}
    return config | heads if config["model_type"] == "gemma3" else config


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4, large", "qwen3_5", "qwen3_5_moe"])
def test_a_random_model_matches_its_checkpoint(name, create, tmp_path):  # noqa: F811
    folder = convertible_checkpoint(tmp_path / "model", name)
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "config.json").write_text(json.dumps(as_published(json.loads((folder / "config.json").read_bytes()))))
    create("seeing", copy)
    model = store.resolve("ollama:seeing")
    # The converter rounds to 16 bits.
    assert text_error(folder, model.path) < 0.02
    assert tower_error(folder, model.path, model.projector) < 0.02
