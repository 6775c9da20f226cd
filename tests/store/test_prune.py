"""Listing and freeing."""

import json
from pathlib import Path

import bentoml
import huggingface_hub
import pytest

from openllm import store
from openllm_core import ModelLoadError, NotFoundError
from tests.support.store import model_files, read_files, weights, write_files

SIZE = sum(map(len, model_files().values()))


def derive(model, num_bytes):
    write_files(model.files.cache_dir, {"int8/packed": bytes(num_bytes)})


def large_files(folder):
    return [file for file in folder.rglob("*") if file.is_file() and file.stat().st_size > 100_000]


def test_the_list_sizes_entries_and_derived_files(hub, tmp_path):
    hub.add("org/model", model_files())
    folder = write_files(tmp_path / "m", model_files())
    derive(store.resolve("org/model"), 10)
    derive(store.resolve(folder), 20)
    listed = json.loads(json.dumps([model.model_dump() for model in store.list_models()]))
    facts = [(each["model_id"], each["in_store"], each["size"], each["derived_size"]) for each in listed]
    assert facts == [("org/model", True, SIZE, 10), (str(folder), False, 0, 20)]
    assert store.prune(derived_only=True) == 30
    assert [(model.model_id, model.derived_size) for model in store.list_models()] == [("org/model", 0)]


def test_prune_frees_what_we_downloaded_and_nothing_else(hub, tmp_path):
    hub.add("org/ours", model_files(0))
    hub.add("org/theirs", model_files(1))
    theirs = huggingface_hub.hf_hub_download("org/theirs", "model.safetensors")
    folder = write_files(tmp_path / "m", model_files(2))
    with bentoml.models.create("legacy-classifier:v1"):
        pass
    for model_id in ("org/ours", "org/theirs", folder):
        store.import_model(model_id)
    assert 2 * len(weights()) < store.prune() < 2 * len(weights()) + 10_000, "our download, and the folder's copy"
    assert store.list_models() == []
    assert [str(model.tag) for model in bentoml.models.list()] == ["legacy-classifier:v1"]
    assert read_files(folder) == model_files(2)
    assert all(file.samefile(theirs) for file in large_files(hub.cache))
    assert large_files(hub.cache)
    assert huggingface_hub.scan_cache_dir(hub.cache).warnings == []
    assert read_files(store.resolve("org/ours").path) == model_files(0)


@pytest.mark.parametrize("is_first", [True, False])
def test_another_program_keeps_its_download_through_our_imports_and_prunes(hub, home, is_first):
    hub.add("org/model", model_files(0))
    if not is_first:
        store.import_model("org/model")
    for name in model_files():
        huggingface_hub.hf_hub_download("org/model", name)
    store.import_model("org/model")
    hub.add("org/model", model_files(1))
    store.import_model("org/model")
    store.prune()
    assert read_files(Path(huggingface_hub.snapshot_download("org/model", local_files_only=True))) == model_files(0)
    assert large_files(home) == []
    assert {file.read_bytes() for file in large_files(hub.cache)} == {weights(0)}


def test_prune_one_model(hub):
    hub.add("org/model", model_files(0))
    hub.add("org/model", model_files(0) | {"config.json": b"{ }"}, revision="other")
    hub.add("org/model-2", model_files(1))
    main, other, second = map(store.resolve, ("org/model", "org/model:other", "org/model-2"))
    assert store.list_models("Org/Model") == [other, main]
    assert store.prune("org/mod") == store.prune("") == 0
    assert store.prune("org/model:other") < 10_000, "the other version still links to the weights"
    assert store.list_models() == [second, main]
    assert store.prune(main.tag) > len(weights())
    assert store.list_models() == [second]
    with pytest.raises(NotFoundError, match="not in the store"):
        store.resolve(main.tag)


def test_prune_clears_what_failed_imports_left(hub, home):
    hub.add("org/model", model_files(0))
    hub.add("org/cut", model_files(1))
    (store.resolve("org/model").path / "openllm.json").unlink()
    (home / "models/safetensors-org--killed/abc").mkdir(parents=True)
    hub.cut_at = 200_000
    with pytest.raises(ModelLoadError):
        store.resolve("org/cut")
    store.prune()
    assert bentoml.models.list() == large_files(home) == large_files(hub.cache) == []
