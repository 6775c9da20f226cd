"""What the store hands out loads in transformers."""

import re
import runpy
from pathlib import Path

import bentoml
import pytest
import safetensors.torch
import torch
import transformers

from openllm import store
from tests.support.models import MINILM, PYTHIA, checkpoint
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


def test_the_hook_in_the_docs(tmp_path):
    page = (Path(__file__).parents[2] / "docs/reference/store.md").read_text(encoding="utf-8")
    (example,) = re.findall(r"```python\n(.*?)```", page, re.S)
    (tmp_path / "example.py").write_text(example)
    folder = tiny_checkpoint(tmp_path / "model", "llama", tokenizer=PYTHIA)
    llm = runpy.run_path(str(tmp_path / "example.py"))["HalfPrecision"](str(folder))
    entry = llm.ensure_pretrained_exists()
    assert entry.tag == llm.make_tag()
    assert entry.tag.startswith("custom-halfprecision-")
    assert {each.dtype for each in safetensors.torch.load_file(entry.path / "model.safetensors").values()} == {
        torch.float16
    }
