"""What the store hands out loads in transformers."""

import bentoml
import pytest
import safetensors.torch
import torch
import transformers

from openllm import store
from tests.support.models import MINILM, checkpoint
from tests.support.store import model_files, read_files
from tests.support.tiny import tiny_checkpoint


def test_a_model_from_the_real_hub():
    cached = checkpoint(MINILM)
    model = store.resolve(MINILM)
    assert model.tag == f"safetensors-sentence-transformers--all-minilm-l6-v2:{cached.name}"
    assert (model.path / "1_Pooling/config.json").is_file()
    assert model.size < 1.05 * (cached / "model.safetensors").stat().st_size, "no other format came along"


@pytest.mark.parametrize("serialisation", ["safetensors", "legacy"])
def test_shards_and_legacy_weights_load(hub, tmp_path, serialisation):
    original = transformers.AutoModelForCausalLM.from_pretrained(tiny_checkpoint(tmp_path / "whole", "llama"))
    original.save_pretrained(tmp_path / "both", max_shard_size="100KB")
    torch.save(safetensors.torch.load_file(tmp_path / "whole/model.safetensors"), tmp_path / "both/pytorch_model.bin")
    hub.add("org/tiny", read_files(tmp_path / "both"))
    path = store.resolve("org/tiny", serialisation=serialisation).path
    assert (len(list(path.glob("*.safetensors"))) > 1) == (serialisation == "safetensors")
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained(path).state_dict(), original.state_dict()
    )


def test_an_exported_entry_works_offline(hub, tmp_path, monkeypatch):
    hub.add("org/model", model_files())
    archive = bentoml.models.export_model(store.resolve("org/model").tag, str(tmp_path / "model.bentomodel"))
    store.prune()
    bentoml.models.import_model(archive)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert read_files(store.resolve("org/model").path) == model_files()
