import sys

import bentoml
import pytest

from tests.support.store import model_files, write_files


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Empty stores, for this process and its children, and an empty working folder."""
    # BentoML fixes its stores' places at first use, and has no public way to move them.
    from bentoml._internal.bento import BentoStore
    from bentoml._internal.configuration.containers import BentoMLContainer
    from bentoml._internal.models import ModelStore

    home = tmp_path / "my home"
    for folder in (home / "models", home / "bentos", tmp_path / "work"):
        folder.mkdir(parents=True)
    monkeypatch.setenv("BENTOML_HOME", str(home))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr("sys.path", [*sys.path])
    monkeypatch.chdir(tmp_path / "work")
    with (
        BentoMLContainer.model_store.patch(ModelStore(home / "models")),
        BentoMLContainer.bento_store.patch(BentoStore(home / "bentos")),
    ):
        assert bentoml.list() == []
        yield home


@pytest.fixture
def model(tmp_path):
    """A build loads no weights, so any bytes do."""
    write_files(tmp_path / "work/My Model", model_files())
    return "./My Model"
