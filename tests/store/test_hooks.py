"""A user's own `import_model`."""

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
