"""A model that is served never changes."""

import os
import shutil

import pytest

import openllm
from openllm import store
from openllm.store import pins
from openllm.weights.tensor_files import TensorFiles
from openllm_core import ModelLoadError
from tests.support.bentos import ADAPTER_FILES
from tests.support.models import SMOLLM
from tests.support.server import PATIENCE, ServerProcess, eventually
from tests.support.store import model_files, read_files, write_files
from tests.support.tiny import tiny_checkpoint

WEIGHTS = "model.safetensors"


def text_of(llm):
    return llm("Once upon a time", max_new_tokens=6, temperature=0)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two models that differ only in their weights."""
    root = tmp_path_factory.mktemp("models")
    return [tiny_checkpoint(root / str(seed), "llama", tokenizer=SMOLLM, seed=seed) for seed in (0, 1)]


@pytest.fixture
def folder(models, tmp_path):
    return shutil.copytree(models[0], tmp_path / "m")


@pytest.mark.parametrize("in_place", [False, True])
def test_weights_replaced_while_they_are_packed(models, folder, monkeypatch, in_place):
    with openllm.LLM(models[0], threads=1) as old, openllm.LLM(models[1], threads=1) as new:
        texts = [text_of(old), text_of(new)]
    assert texts[0] != texts[1]
    read = TensorFiles.read

    def save_halfway(checkpoint, name, *rows):
        if "layers.1.mlp" in name:
            monkeypatch.setattr(TensorFiles, "read", read)
            if not in_place:
                (folder / WEIGHTS).unlink()
            shutil.copyfile(models[1] / WEIGHTS, folder / WEIGHTS)
        return read(checkpoint, name, *rows)

    monkeypatch.setattr(TensorFiles, "read", save_halfway)
    with openllm.LLM(folder, threads=1) as llm:
        assert (text_of(llm), llm.tag) == (texts[1], store.make_tag(folder))
    shutil.copyfile(models[0] / WEIGHTS, folder / WEIGHTS)
    with openllm.LLM(folder, threads=1) as llm:
        assert text_of(llm) == texts[0]


def test_what_loads_later_is_of_the_same_model_or_is_refused(models, folder):
    with openllm.LLM(folder, threads=1) as llm:
        text, tag = text_of(llm), llm.tag
        shutil.copyfile(models[1] / WEIGHTS, folder / WEIGHTS)
        assert (text_of(llm), llm.tag) == (text, tag)
        for later in (lambda: llm.model, lambda: llm.tokenizer):
            with pytest.raises(ModelLoadError, match="changed while they were in use"):
                later()
        shutil.copyfile(models[0] / WEIGHTS, folder / WEIGHTS)
        assert llm.tokenizer.encode("Once") == llm.tokenize("Once")


def test_a_tokenizer_that_was_read_never_meets_another_models_weights(folder):
    with openllm.LLM(folder, threads=1) as llm:
        llm.tokenize("Once")
        with (folder / "tokenizer.json").open("a") as file:
            file.write("\n")
        with pytest.raises(ModelLoadError, match="changed while they were in use"):
            text_of(llm)


@pytest.fixture
def worker(tmp_path, monkeypatch):
    """Gives the files that one more worker of a server would load, by their roles."""
    monkeypatch.setattr(pins, "_of_server", pins.PinFolder(tmp_path))

    def worker(model_id, draft, adapter, embedder):
        loader = openllm.LLM(model_id, draft_model=draft, adapter_map={adapter: "a"})._loader
        paths = loader.load_generator(lambda: [loader.stored().path, loader.files_of(draft).path], print)
        paths += [loader.adapter_paths()["a"], loader.load_encoder(embedder, lambda: loader.files_of(embedder).path)]
        return [read_files(path) for path in paths]

    return worker


def four_models(seed):
    adapter = ADAPTER_FILES | {"adapter_model.safetensors": bytes([seed])}
    return [model_files(seed), model_files(seed + 1), adapter, model_files(seed + 2)]


def test_every_worker_gets_the_first_ones_commits(hub, worker, monkeypatch):
    ids = ["org/model", "org/draft", "org/lora", "org/embedder"]
    monkeypatch.setenv("OPENLLM_USE_LOCAL_LATEST", "0")
    for seed in (0, 10):
        for model_id, files in zip(ids, four_models(seed), strict=True):
            hub.add(model_id, files)
            if seed:
                store.import_model(model_id)
        assert worker(*ids) == four_models(0)
    store.prune()
    assert worker(*ids) == four_models(0)
    store.prune()
    hub.commits = {key: commit for key, commit in hub.commits.items() if key[1] == "main"}
    with pytest.raises(
        ModelLoadError, match=r"began with org/model as safetensors-org--model:\w+, which can no longer"
    ):
        worker(*ids)


@pytest.mark.parametrize("role", range(4), ids=["model", "draft", "adapter", "embedder"])
def test_no_worker_gets_a_folder_that_has_changed(tmp_path, worker, role):
    ids = [str(write_files(tmp_path / str(index), files)) for index, files in enumerate(four_models(0))]
    worker(*ids)
    for file in (tmp_path / str(role)).iterdir():
        os.utime(file, (1, 1))
    assert worker(*ids) == four_models(0)
    write_files(tmp_path / str(role), four_models(10)[role])
    with pytest.raises(ModelLoadError, match=f"began with {ids[role]} as .*its files have changed"):
        worker(*ids)


def completion(server):
    body = {"prompt": "Once upon a time", "max_tokens": 6, "temperature": 0}
    return server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]


def test_a_replacing_worker_serves_the_same_model_or_the_server_stops(models, folder):
    tag = store.import_model(folder).tag
    with ServerProcess(folder, threads=1) as server:
        text = completion(server)
        assert f"The version of {folder} is {tag}." in server.log()
        shutil.copyfile(models[1] / WEIGHTS, folder / WEIGHTS)
        server.workers()[0].kill()
        eventually(lambda: server.log().count(tag) == 2)
        assert completion(server) == text, "the store has that version"
        store.prune()
        server.workers()[0].kill()
        assert server.process.wait(PATIENCE) == 1
        assert (
            server.log().splitlines()[-1].startswith(f"This server began with {folder} as {tag}, which can no longer")
        )
