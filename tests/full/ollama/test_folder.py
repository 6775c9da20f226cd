"""`ollama:` names, on a folder that `ollama create` wrote."""

import json
import shutil
import subprocess
from types import SimpleNamespace

import httpx
import pytest

from openllm import LLM
from tests.store.conftest import home  # noqa: F401
from tests.support.gguf_files import write_gguf
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint
from tests.support.scripted_server import closed_port
from tests.support.server import ServerProcess, eventually

MODELFILE = """
SYSTEM You name cities.
MESSAGE user What is the capital of Italy?
MESSAGE assistant The capital of Italy is Rome.
PARAMETER temperature 0
PARAMETER num_ctx 512
PARAMETER stop <|im_start|>
PARAMETER stop ris
LICENSE Apache-2.0
"""
OPENING = [
    {"role": "system", "content": "You name cities."},
    {"role": "user", "content": "What is the capital of Italy?"},
    {"role": "assistant", "content": "The capital of Italy is Rome."},
]
QUESTION = {"role": "user", "content": "What is the capital of France?"}


def answers(address):
    try:
        return httpx.get(address, trust_env=False).is_success
    except httpx.TransportError:
        return False


@pytest.fixture
def create(program, run, tmp_path, monkeypatch):
    """Ollama's server has ended by the time that the model is read."""
    path, environment = program
    with closed_port() as port:
        server = SimpleNamespace(address=f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OLLAMA_MODELS", folder := str(tmp_path / "models"))

    def create(name, source, rest=""):
        (modelfile := tmp_path / "Modelfile").write_text(f"FROM {source}\n{rest}")
        with subprocess.Popen([path, "serve"], env=environment(server) | {"OLLAMA_MODELS": folder}) as process:
            try:
                eventually(lambda: process.poll() is not None or answers(server.address))
                run(server, "create", name, "--file", modelfile)
            finally:
                process.terminate()

    return create


def test_a_gguf_file_is_served_with_its_modelfile(create, tmp_path):
    create("someone/Cities:v1", write_gguf(checkpoint(SMOLLM), tmp_path / "model.gguf", dtype="float16"), MODELFILE)
    with ServerProcess("ollama:someone/Cities:v1") as server:
        reply = server.http.post("/v1/chat/completions", json={"messages": [QUESTION]}).raise_for_status().json()
        (listed,) = server.http.get("/v1/models").json()["data"]
        assert "Ignoring" not in server.log()
    assert reply["choices"][0]["message"]["content"] == "The capital of France is Pa"
    assert reply["usage"]["prompt_tokens"] == len(LLM(checkpoint(SMOLLM)).tokenize_chat([*OPENING, QUESTION]))
    assert listed["max_model_len"] == 512


def test_a_checkpoint_that_ollama_converted_has_its_text(create, tmp_path):
    source = shutil.copytree(checkpoint(SMOLLM), tmp_path / "checkpoint")  # Ollama follows no link out of the folder.
    config = json.loads((source / "config.json").read_bytes()) | {"head_dim": 64}  # As transformers saves it today.
    (source / "config.json").write_text(json.dumps(config))
    create("converted", source)
    with LLM("ollama:converted", temperature=0, max_model_len=256) as llm:
        assert llm.generate(STORY_PROMPT, max_new_tokens=12).outputs[0].text == STORY_GREEDY
        assert (llm.backend, llm.chat([QUESTION], max_new_tokens=100).finish_reason) == ("pt", "stop")
