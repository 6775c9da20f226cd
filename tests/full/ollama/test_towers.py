"""Models that see go through Ollama's own converter, which puts the tower among the model's tensors."""

import pytest

from openllm import store
from tests.full.ollama.test_folder import create, home  # noqa: F401
from tests.support.mmproj import as_published, convertible_checkpoint, text_error, tower_error


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4, large", "qwen3_5", "qwen3_5_moe"])
def test_a_random_model_matches_its_checkpoint(name, create, tmp_path):  # noqa: F811
    folder = convertible_checkpoint(tmp_path / "model", name)
    create("seeing", as_published(folder))
    model = store.resolve("ollama:seeing")
    # The converter rounds to 16 bits.
    assert text_error(folder, model.path) < 0.02
    assert tower_error(folder, model.path, model.projector) < 0.02
