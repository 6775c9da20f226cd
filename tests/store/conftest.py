import pytest
from huggingface_hub import constants

from openllm import store
from tests.support.hub import Hub


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty store, for this process and its children."""
    # BentoML fixes its store's place at first use, and has no public way to move it.
    from bentoml._internal.configuration.containers import BentoMLContainer
    from bentoml._internal.models import ModelStore

    home = tmp_path / "bentoml"
    (home / "models").mkdir(parents=True)
    with BentoMLContainer.model_store.patch(ModelStore(home / "models")):
        monkeypatch.setenv("BENTOML_HOME", str(home))
        assert store.list_models() == []
        yield home


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A loopback hub with an empty cache, for this process and its children."""
    hub = Hub()
    hub.cache = tmp_path / "hub-cache"
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setenv("HF_TOKEN", "hf_anonymous")
    for name in ("HF_HUB_OFFLINE", "HF_HUB_DISABLE_PROGRESS_BARS"):
        monkeypatch.delenv(name, raising=False)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(hub.cache))
    yield hub
    hub.close()
