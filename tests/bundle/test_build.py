"""Whole builds. BentoML takes some seconds for each, so there are few. tests/full/bento serves one."""

import json
import sys
import zipfile
from pathlib import Path

import bentoml
import pytest

import openllm
from openllm import store
from openllm.bundle import packing
from openllm_core import OpenLLMException, ValidationError
from tests.support.bentos import ADAPTER_FILES, contents, manifest_of, requirements_of
from tests.support.program import openllm as command
from tests.support.store import model_files, write_files

AWKWARD = "a\"b'c\n{{ 7*7 }} $(id) `id` é"
SECRET = "s3cret-0f-the-builder"


def test_a_bento_holds_its_models_its_settings_and_no_secret(model, home):
    write_files(Path("lora"), ADAPTER_FILES)
    for seed, name in enumerate(["draft", "embedder", "reranker"], 1):
        write_files(Path(name), model_files(seed))
    Path("chat.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n!")
    variables = {"OPENLLM_API_KEY": SECRET, "HF_TOKEN": SECRET, "OPENLLM_MAX_QUEUE": "7", "OPENLLM_PORT": "1234"}
    result = command(
        *("build", model, "--adapter-id", "lora:pirate", "--draft-model", "draft", "--embedding-model", "embedder"),
        *("--rerank-model", "reranker", "--chat-template", "chat.jinja", "--kv-cache-size", "1MiB", "--cors"),
        *("--stop", AWKWARD, "--served-model-name", AWKWARD, "--api-workers", 4096, "--bento-version", "V1", "-ojson"),
        **variables,
    )
    built = json.loads(result.ok)
    path, manifest = Path(built["path"]), manifest_of(built["path"])

    assert built["tag"] == "my-model-service:v1"
    assert manifest["settings"] == {
        "model_id": model,
        "backend": "pt",
        "adapter_map": {"lora": "pirate"},
        "draft_model": "draft",
        "embedding_model": "embedder",
        "rerank_model": "reranker",
        "chat_template": "chat_template.jinja",
        "kv_cache_size": 2**20,
        "max_queue": 7,
        "cors": True,
        "api_workers": 4096,
        "stop": [AWKWARD],
        "served_model_name": [AWKWARD],
    }
    assert (path / "src/chat_template.jinja").read_bytes() == b"{{ messages[0].content }}\n!"
    tags = {*manifest["models"].values(), *manifest["adapters"].values()}
    assert len(tags) == 5
    assert tags == set(built["models"]) == {str(each.tag) for each in bentoml.get(built["tag"]).info.models}

    assert list(path.rglob("*.safetensors")) == []
    assert {file.stat().st_nlink for tag in tags for file in store.resolve(tag).path.iterdir()} == {1}
    assert list((home / "openllm/builds").iterdir()) == []

    files = contents(path)
    for wheel in path.glob("src/wheels/*"):
        with zipfile.ZipFile(wheel) as archive:
            files |= {f"{wheel.name}/{name}": archive.read(name) for name in archive.namelist()}
    assert [name for name, data in files.items() if SECRET.encode() in data] == []
    assert [name for name, data in files.items() if b"{{ 7*7 }}" in data] == ["src/openllm-bento.json"]
    ours = [line for line in requirements_of(path) if "openllm" in line]
    assert sorted(ours) == sorted(f"./wheels/{wheel.name}" for wheel in path.glob("src/wheels/*"))
    assert len(ours) == 3


def test_an_older_bento_outlives_every_refusal_and_failure(model, monkeypatch):
    older = openllm.build(model, bento_version="v1", top_k=1)
    before = contents(older.path)

    with pytest.raises(ValidationError, match=r"my-model-service:v1 exists.*--overwrite"):
        openllm.build(model, bento_version="v1")
    with pytest.raises(OpenLLMException, match="no file or folder"):
        openllm.build(model, bento_version="v1", overwrite=True, adapter_map=["./missing"])
    with monkeypatch.context() as patch, pytest.raises(OpenLLMException, match="BentoML could not build"):
        patch.setattr(sys, "executable", "false")
        openllm.build(model, bento_version="v1", overwrite=True)
    assert contents(older.path) == before

    install = packing.install

    def fail_halfway(*arguments):
        write_files(Path(older.path), {"bento.yaml": b"half"})
        raise KeyboardInterrupt

    def fail_and_then_succeed(*arguments, **keywords):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(bentoml, "import_bento", fail_halfway)
            install(*arguments, **keywords)
        assert contents(older.path) == before
        install(*arguments, **keywords)

    monkeypatch.setattr(packing, "install", fail_and_then_succeed)
    newer = openllm.build(model, bento_version="v1", overwrite=True, top_k=2)
    assert manifest_of(newer.path)["settings"]["top_k"] == 2
    assert [bento.tag for bento in bentoml.list()] == [bentoml.get("my-model-service:latest").tag] == [older.tag]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"api_key": "k"}, "does not hold api_key: set OPENLLM_API_KEY"),
        ({"ssl_keyfile": "key.pem"}, "does not hold ssl_keyfile"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"bento_version": "../v1"}, "cannot be a Bento's version"),
        ({"bento_version": "latest"}, "cannot be a Bento's version"),
        ({"backend": "ggml"}, "reads only GGUF"),
        ({"backend": "ctranslate", "draft_model": "x/y"}, "does not support draft_model"),
        ({"backend": "pytorch"}, "no backend named"),
        ({"llm_class": "nowhere:Mine"}, "Cannot import"),
        ({"chat_template": "missing.jinja"}, "Cannot read the chat template"),
        ({"chat_template": "broken.jinja"}, "template"),
        ({"model_id": None}, "Name the model"),
    ],
)
def test_a_refused_build_makes_no_bento(model, keywords, message):
    Path("broken.jinja").write_text("{% for %}")
    with pytest.raises(OpenLLMException, match=message):
        openllm.build(**{"model_id": model} | keywords)
    assert bentoml.list() == []


def test_a_users_own_bento_is_never_overwritten(model, home):
    write_files(home / "bentos/my-model-service/v1", {"bento.yaml": b"name: my-model-service"})
    with pytest.raises(ValidationError, match="did not build"):
        openllm.build(model, bento_version="v1", overwrite=True)
