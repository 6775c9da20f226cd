"""A user's own `import_model`."""

import os
from pathlib import Path

import bentoml
import pytest

from openllm import store
from openllm_core import ModelLoadError
from tests.support.store import model_files, read_files, write_files


def through_bentoml(model_id, tag):
    with bentoml.models.create(tag) as model:
        write_files(Path(model.path), model_files(1))
    return model


@pytest.mark.parametrize("way", ["bentoml", "folder", "default"])
def test_a_hook_runs_once_and_never_passes_for_the_original(hub, tmp_path, way):
    hub.add("org/model", model_files(0))
    hub.add("org/other", model_files(1))
    calls = []

    def hook(model_id, tag):
        calls.append(model_id)
        if way == "default":
            return store.import_model("org/other", tag)
        return through_bentoml(model_id, tag) if way == "bentoml" else write_files(tmp_path / "m", model_files(1))

    tag = store.make_tag("org/model", variant="Merged")
    model = store.import_with(hook, "org/model", tag)
    assert (model.tag, read_files(model.path)) == (tag, model_files(1))
    assert read_files(store.resolve("org/model").path) == model_files(0)
    store.prune("org/other" if way != "default" else "org/model")
    hub.close()
    assert store.import_with(hook, "org/model", store.make_tag("org/model", variant="Merged")) == model
    assert calls == ["org/model"]


@pytest.mark.parametrize("way", ["folder", "default", "hard link", "symbolic link", "linked folder"])
def test_what_a_hook_stores_shares_no_bytes_with_a_folder(tmp_path, way):
    folder = write_files(tmp_path / "m", model_files(0))

    def hook(model_id, tag):
        if way in ("folder", "default"):
            return folder if way == "folder" else store.import_model(model_id, tag)
        with bentoml.models.create(tag):
            pass
        root = Path(bentoml.models.get(tag).path)
        for original in [folder] if way == "linked folder" else folder.iterdir():
            (os.link if way == "hard link" else os.symlink)(original, root / original.name)
        return root

    model = store.import_with(hook, str(folder), store.make_tag(folder, variant="Linking"))
    write_files(folder, model_files(1))
    assert read_files(model.path / "m" if way == "linked folder" else model.path) == model_files(0)


def test_a_hook_may_write_into_what_it_got_from_the_hub(hub):
    hub.add("org/model", model_files(0))

    def hook(model_id, tag):
        return write_files(store.import_model(model_id, tag).path, model_files(1))

    store.import_with(hook, "org/model", store.make_tag("org/model", variant="Editing"))
    assert read_files(store.resolve("org/model").path) == model_files(0)


def test_what_a_hook_stored_stays_until_its_original_is_imported_again(hub):
    def stored():
        return store.import_with(store.import_model, "org/model", store.make_tag("org/model", variant="Plain"))

    for seed in (0, 1):
        hub.add("org/model", model_files(seed))
        assert read_files(stored().path) == model_files(0)
    store.import_model("org/model")
    assert read_files(stored().path) == model_files(1)


def test_with_a_version_a_hook_may_have_its_own_source(hub):
    tag = store.make_tag("vault://models/ours", model_version="7", variant="FromVault")
    assert read_files(store.import_with(through_bentoml, "vault://models/ours", tag).path) == model_files(1)
    assert hub.requests == []


def test_a_hook_that_fails_leaves_nothing():
    def failing(model_id, tag):
        through_bentoml(model_id, tag)
        raise RuntimeError("halfway")

    tag = store.make_tag("org/model", model_version="1", variant="Failing")
    with pytest.raises(RuntimeError, match="halfway"):
        store.import_with(failing, "org/model", tag)
    with pytest.raises(ModelLoadError, match="must return a store entry or a folder, not NoneType"):
        store.import_with(lambda model_id, tag: None, "org/model", tag)
    assert store.list_models() == bentoml.models.list() == []
