"""`ollama:` names, on a folder that is laid out as Ollama's is."""

import shutil
from functools import partial

import pytest

from openllm import LLM, store
from openllm.store import ollama
from openllm.store.references import OllamaReference
from openllm_core.exceptions import ModelLoadError, NotFoundError, UnsupportedError, ValidationError
from tests.store.conftest import home  # noqa: F401
from tests.support.ollama import LIBRARY, TEMPLATE, pull_into, weights

HI = {"role": "user", "content": "Hi"}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(folder := tmp_path / "ollama"))
    return folder


@pytest.fixture
def pull(folder):
    return partial(pull_into, folder)


def prompt_of(llm, *messages):
    return llm.detokenize(llm.tokenize_chat([*messages]))


def state_of(folder):
    """A new link or mode would show in a file's ctime."""
    return {file: (file.stat().st_ctime_ns, file.stat().st_size) for file in (folder, *folder.rglob("*"))}


def test_it_runs_in_place_and_nothing_is_written_there(pull, folder, tmp_path):
    pull()
    (file := tmp_path / "same.gguf").write_bytes(weights())
    before, outputs = state_of(folder), []
    for model_id in ("ollama:tiny", file):
        with LLM(model_id, temperature=0, threads=1) as llm:
            outputs.append(llm.generate("ab", max_new_tokens=6, ignore_eos=True).outputs[0].token_ids)
    assert outputs[0] == outputs[1]
    assert store.resolve("ollama:tiny").path.parent == folder / "blobs"
    assert [model.derived_size > 0 for model in store.list_models("ollama:tiny")] == [True]
    store.import_model("ollama:tiny")
    store.prune("ollama:tiny")
    assert [model.model_id for model in store.list_models()] == [str(file)]
    assert state_of(folder) == before


@pytest.mark.parametrize(
    ("name", "place", "full_name"),
    [
        ("tiny", f"{LIBRARY}/tiny/latest", "tiny:latest"),
        ("Tiny3.1:1b-q8_0", f"{LIBRARY}/tiny3.1/1b-Q8_0", "tiny3.1:1b-q8_0"),
        ("someone/tiny", f"{OllamaReference().host}/someone/tiny/latest", "someone/tiny:latest"),
        ("hub.example/Org/Tiny-GGUF:Q8_0", "hub.example/Org/Tiny-GGUF/Q8_0", "hub.example/org/tiny-gguf:q8_0"),
    ],
)
def test_names_are_spelt_as_in_ollama(name, place, full_name, pull):
    pull(f"{LIBRARY}/tiny/other", model=weights(seed=1))
    pull(place)
    found = store.resolve(f"ollama:{name}")
    assert (found.model_id, found.path.read_bytes()) == (f"ollama:{full_name}", weights())


@pytest.mark.parametrize("place", ["home", "service"])
def test_the_usual_folders_are_searched(place, pull, folder, tmp_path, monkeypatch):
    pull()
    places = {"home": tmp_path / "user/.ollama/models", "service": tmp_path / "service"}
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.setattr(ollama, "_SERVICE_FOLDER", places["service"])
    monkeypatch.delenv("OLLAMA_MODELS")
    with pytest.raises(NotFoundError, match="set OLLAMA_MODELS"):
        store.resolve("ollama:tiny")
    shutil.copytree(folder, places[place])
    assert store.resolve("ollama:tiny").path.is_relative_to(places[place])


def test_its_system_text_and_messages_open_a_conversation(pull):
    pull(system=b"Be brief.", messages=[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
    llm = LLM("ollama:tiny")
    assert prompt_of(llm, HI) == "[system:Be brief.][user:a][assistant:b][user:Hi]"
    assert prompt_of(llm, {"role": "system", "content": "Own."}, HI) == "[system:Own.][user:a][assistant:b][user:Hi]"


def test_its_parameters_lie_below_the_users(pull, caplog):
    parameters = {"temperature": 0.25, "top_k": 7, "repeat_penalty": 1.5, "num_predict": 3, "seed": -1, "num_ctx": 100}
    pull(params=parameters | {"stop": ["<s>", "END"], "mirostat": 2, "num_gpu": 1})
    with LLM("ollama:tiny", top_k=5, threads=1) as llm:
        assert len(llm.generate("a", ignore_eos=True).outputs[0].token_ids) == 3
        found = [llm.config[name] for name in ("temperature", "top_k", "repetition_penalty", "seed")]
        assert found == [0.25, 5, 1.5, None]
        assert ([*llm.config["stop"]], [*llm.config["eos_token_id"]], llm.context_length) == (["END"], [1, 2], 100)
    assert "Ollama model's 'mirostat', which" in caplog.text


@pytest.mark.parametrize(("num_ctx", "settings", "length"), [(9999, {}, 256), (100, {"max_model_len": 200}, 200)])
def test_its_context_gives_way_to_the_models_and_the_users(num_ctx, settings, length, pull):
    pull(params={"num_ctx": num_ctx})
    with LLM("ollama:tiny", threads=1, **settings) as llm:
        assert llm.context_length == length


def test_an_imported_model_outlives_the_folder_with_its_system_text(pull, folder):
    pull(system=b"First.")
    tag = store.import_model("ollama:tiny").tag
    pull(system=b"Second.")
    assert prompt_of(LLM("ollama:tiny"), HI) == "[system:Second.][user:Hi]"
    shutil.rmtree(folder)
    assert prompt_of(LLM(tag), HI) == "[system:First.][user:Hi]"


def test_a_model_with_only_ollamas_template_needs_the_users(pull, tmp_path):
    pull(model=weights(template=None))
    with pytest.raises(UnsupportedError, match=r"ollama:tiny:latest has no Jinja chat template.*--chat-template"):
        LLM("ollama:tiny").load()
    (file := tmp_path / "own.jinja").write_text(TEMPLATE)
    assert prompt_of(LLM("ollama:tiny", chat_template=str(file)), HI) == "[user:Hi]"


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ({"model": None}, "no weights on this machine"),
        ({"model": b"something else"}, "not in a GGUF file"),
        ({"model": None, "tensor": b"numbers"}, "not in a GGUF file"),
        ({"adapter": b"GGUF"}, "LoRA adapter"),
        ({"novelty": b""}, "a layer of the kind 'novelty'"),
        ({"params": b"{"}, "is not JSON"),
        ({"params": [1]}, "not as Ollama writes them"),
    ],
    ids=str,
)
def test_layers_that_cannot_be_read_are_refused_by_name(layers, words, pull):
    pull(**layers)
    with pytest.raises(UnsupportedError, match=f"Cannot serve ollama:tiny:latest, since .*{words}"):
        LLM("ollama:tiny").load()


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"schemaVersion": 2', '"schemaVersion": 3', "not of version 2"),
        ("sha256:", "sha256:../", "without a digest"),
        ("image.license", "image.model", "several model layers"),
        ("{", "[" * 10**5, "is not JSON"),
    ],
    ids=["version", "digest", "two models", "nesting"],
)
def test_so_is_a_manifest(old, new, words, pull):
    manifest = pull()
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(UnsupportedError, match=f"Cannot serve ollama:tiny:latest, since .*{words}"):
        store.resolve("ollama:tiny")


def test_what_is_missing_is_named(pull, folder):
    pull()
    with pytest.raises(NotFoundError, match="Did you mean 'ollama:tiny:latest'"):
        store.resolve("ollama:tinny")
    pull(f"{LIBRARY}/gem/270m")
    with pytest.raises(NotFoundError, match="Did you mean 'ollama:gem:270m'"):
        store.resolve("ollama:gem")
    with pytest.raises(NotFoundError, match="Get it with `ollama pull phi4:latest`"):
        store.resolve("ollama:phi4")
    store.resolve("ollama:tiny").path.unlink()
    with pytest.raises(ModelLoadError, match="lacks its blob"):
        store.resolve("ollama:tiny")
    (folder / "manifests").rename(folder / "manifests-v2")
    with pytest.raises(UnsupportedError, match="manifests-v2 is a layout that is not known"):
        store.resolve("ollama:tiny")


@pytest.mark.parametrize("name", ["", "../tiny", "a/b/c/d", "tiny:", "tiny:*"])
def test_a_name_cannot_be_a_path_or_a_pattern(name, pull):
    pull()
    with pytest.raises(ValidationError, match="write ollama:NAME"):
        store.resolve(f"ollama:{name}")
