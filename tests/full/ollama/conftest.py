"""Ollama's own clients, against `openllm start` and `openllm serve`. Its server only writes a folder."""

import os
import shutil
import subprocess

import ollama
import pytest

from tests.support.checkout import ROOT
from tests.support.frameworks import no_tracing  # noqa: F401
from tests.support.hub import Hub
from tests.support.models import DISTILGPT2, GRANITE_4, MINILM, SMOLLM, checkpoint
from tests.support.ollama import LIBRARY, pull_into
from tests.support.server import PATIENCE, CatalogProcess, ServerProcess
from tests.support.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def started():
    with ServerProcess(SMOLLM, served_model_name=["chat"], temperature=0, max_new_tokens=40) as process:
        yield process


@pytest.fixture(scope="session")
def hub():
    hub = Hub()
    yield hub
    hub.close()


@pytest.fixture(scope="session")
def served(tmp_path_factory, hub):
    """With a store of its own, and a hub on loopback to pull from."""
    folder = tmp_path_factory.mktemp("served")
    pull_into(folder / "ollama", f"{LIBRARY}/tiny/1b", system=b"Be brief.", params=b'{"repeat_last_n": 9}')
    (folder / "models.toml").write_text(f"""
        [models.chat]
        model_id = '{checkpoint(SMOLLM)}'
        temperature = 0
        max_new_tokens = 40

        [models.granite]
        model_id = '{checkpoint(GRANITE_4)}'
        max_model_len = 2048
        temperature = 0

        [models."tiny:1b"]
        model_id = 'ollama:tiny:1b'

        [models.plain]
        model_id = '{tiny_checkpoint(folder / "plain", "llama", tokenizer=DISTILGPT2)}'

        [models.minilm]
        model_id = '{checkpoint(MINILM)}'
    """)
    env = {"BENTOML_HOME": str(folder / "store"), "HF_HOME": str(folder / "hub"), "HF_ENDPOINT": hub.url}
    env["OLLAMA_MODELS"] = str(folder / "ollama")
    with CatalogProcess(models_file=folder / "models.toml", allow_pull=True, memory_budget="4GiB", env=env) as process:
        yield process


@pytest.fixture(scope="session", params=["started", "served"])
def server(request):
    """Each of the two in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def embedder(server):
    return "minilm" if isinstance(server, CatalogProcess) else MINILM


@pytest.fixture
def client_of():
    clients = []

    def connect(server):
        clients.append(ollama.Client(server.address, timeout=PATIENCE, trust_env=False))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def program(tmp_path):
    """The program, and for a server all its environment: it gets none of the user's keys, history or proxies."""
    path = shutil.which("ollama", path=os.pathsep.join([str(ROOT / ".venv-ollama/bin"), os.environ["PATH"]]))
    assert path, "Install Ollama, or install micromamba and run tests/full/ollama/get-ollama."
    return path, lambda server: {"HOME": str(tmp_path), "OLLAMA_HOST": server.address, "OLLAMA_NO_CLOUD": "1"}


@pytest.fixture
def run(program):
    path, environment = program

    def run(server, *arguments, status=0):
        result = subprocess.run(
            [path, *arguments], input="", env=environment(server), capture_output=True, text=True, check=False
        )
        assert result.returncode == status, result.stderr
        return result

    return run
