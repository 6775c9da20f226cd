"""Which mmproj a GGUF model gets, and that the store keeps it."""

import json

import huggingface_hub
import pytest

from openllm import store
from openllm.store import entries
from openllm.store.importing import find_on_disk
from openllm.store.projectors import match_projector
from openllm.store.versions import by_preference
from openllm_core.exceptions import ModelLoadError, NotFoundError, ValidationError
from tests.support.ollama import pull_into
from tests.support.store import model_files, read_files, weights, write_files

TWO_MODELS = "a-4b-Q8_0 a-12b-Q8_0"


def gguf_files(names):
    return {f"{name}.gguf": b"GGUF" + weights(seed, 100) for seed, name in enumerate(names.split())}


@pytest.mark.parametrize(
    ("names", "in_folder", "in_repository"),
    [
        ("m-Q4_K_M", "", ""),
        ("m-Q4_K_M m-UD-Q2_K_XL m-f16 mmproj-F32 mmproj-F16 mmproj-BF16", "mmproj-BF16", "mmproj-BF16"),
        ("m-Q8_0 mmproj-m-Q8_0 mmproj-m-f16 mmproj-m-Q4_0", "mmproj-m-f16", "mmproj-m-f16"),
        ("m.i1-Q4_K_M m.mmproj-Q8_0", "m.mmproj-Q8_0", "m.mmproj-Q8_0"),
        ("m-Q8_0 imatrix_x mtp-m-Q8_0 mmproj-model-f16", "mmproj-model-f16", "mmproj-model-f16"),
        ("gemma-3-4b-it-q4_0 mmproj-model-f16-4B", "mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("Q8_0/m-Q8_0-00001-of-00002 Q4_0/m-Q4_0 mmproj-F16", "mmproj-F16", "mmproj-F16"),
        ("m-Q8_0 mmproj/m-F16", "mmproj/m-F16", "mmproj/m-F16"),
        (f"{TWO_MODELS} mmproj-a-12b-f16 mmproj-A_4B-Q8_0", "mmproj-A_4B-Q8_0", "mmproj-A_4B-Q8_0"),
        (f"{TWO_MODELS} mmproj-a-12b-f16", "", ""),
        (f"{TWO_MODELS} mmproj-F16", "", "mmproj-F16"),
        ("a-4b-tuned-Q8_0 a-4b-Q8_0 mmproj-a-4b-f16", "", "mmproj-a-4b-f16"),
        ("a-4b-Q8_0 a-4b-tuned-Q8_0 mmproj-a-4b-f16", "mmproj-a-4b-f16", "mmproj-a-4b-f16"),
        ("SmolVLM-256M-F16 mmproj-SmolVLM2-256M-F16", "", "mmproj-SmolVLM2-256M-F16"),
        ("tuned-Q8_0 mmproj-a-f16 mmproj-b-f16", "", ""),
        ("small/a-Q8_0 large/b-Q8_0 large/mmproj-F16", "", ""),
        ("small/a-Q8_0 small/mmproj-F16 large/b-Q8_0 large/mmproj-BF16", "small/mmproj-F16", "small/mmproj-F16"),
    ],
)
def test_the_first_model_gets_its_own_projector(names, in_folder, in_repository):
    model, *_ = files = [*gguf_files(names)]
    found = [match_projector(model, files, is_repository=each).removesuffix(".gguf") for each in (False, True)]
    assert found == [in_folder, in_repository]


def test_a_repository_gives_one_projector_and_none_is_a_model(hub, monkeypatch):
    files = gguf_files("m-Q4_K_M mmproj-F32 mmproj-F16")
    hub.add("org/m-GGUF", files)
    model = store.resolve("org/m-GGUF")
    assert [name for name, _ in hub.downloads] == ["m-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert model.files.projector.read_bytes() == files["mmproj-F16.gguf"]
    with pytest.raises(NotFoundError, match=r"no F16: name one of m-Q4_K_M\.$"):
        store.resolve("org/m-GGUF:F16")
    with pytest.raises(NotFoundError, match=r"name one of mmproj-F16\.gguf, mmproj-F32\.gguf, none"):
        store.resolve("org/m-GGUF", mmproj="mmproj.gguf")

    named, without = (store.resolve("org/m-GGUF", mmproj=name) for name in ("mmproj-F32.gguf", "none"))
    assert (named.projector.name, without.projector) == ("mmproj-F32.gguf", None)
    assert len({model.tag, named.tag, without.tag}) == 3
    assert len(hub.downloads) == 3
    assert by_preference(entries.find_all())[0].tag == model.tag  # `serve` gives this one the model's name.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert [store.resolve("org/m-GGUF"), find_on_disk("org/m-GGUF", mmproj="mmproj-F32.gguf")] == [model, named]
    with pytest.raises(ValidationError, match="holds the files that it was stored with"):
        store.resolve(model.tag, mmproj="mmproj-F32.gguf")


def test_an_entry_from_before_projectors_opens_and_an_import_adds_one(hub):
    hub.add("org/m-GGUF", gguf_files("m-Q4_K_M mmproj-F16"))
    first = store.resolve("org/m-GGUF")
    marker = json.loads((file := first.path.with_name("openllm.json")).read_bytes())
    del marker["projector"], marker["mmproj"], marker["sizes"]["mmproj-F16.gguf"]
    file.write_text(json.dumps(marker))
    first.projector.unlink()
    hub.requests.clear()
    old = store.resolve("org/m-GGUF")
    assert (old.tag, old.projector, hub.requests) == (first.tag, None, [])
    assert (store.resolve("org/m-GGUF", mmproj="none").tag, hub.requests) == (first.tag, [])
    assert store.import_model("org/m-GGUF").projector == store.resolve("org/m-GGUF").projector == first.projector
    assert first.projector.is_file()
    assert store.resolve("org/m-GGUF", mmproj="none").projector is None


def test_the_hubs_cache_gives_only_the_repositorys_own_projector(hub, tmp_path, monkeypatch):
    hub.add("org/m-GGUF", files := gguf_files("m-Q4_K_M mmproj-base-F16"))
    for name in files:
        huggingface_hub.hf_hub_download("org/m-GGUF", name)
    monkeypatch.chdir(write_files(tmp_path / "here", {"mmproj-base-F16.gguf": b"GGUF of another model"}))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for mmproj in ("mmproj-base-F16.gguf", None):
        assert store.resolve("org/m-GGUF", mmproj=mmproj).projector.read_bytes() == files["mmproj-base-F16.gguf"]


def test_a_version_keeps_the_projector_that_it_was_stored_with(tmp_path, caplog):
    file = write_files(tmp_path / "files", gguf_files("m")) / "m.gguf"
    without = store.import_model(file, model_version="v1")
    write_files(file.parent, gguf_files("mmproj-m-F16 tower"))
    assert store.import_model(file, model_version="v1") == store.resolve(file, model_version="v1", mmproj="none")
    assert f"{without.tag} stays without" in caplog.text
    assert store.import_model(file, model_version="v2").projector.name == "mmproj-m-F16.gguf"
    for version, mmproj in (("v1", "tower.gguf"), ("v2", "tower.gguf"), ("v2", "none")):
        with pytest.raises(ValidationError, match="holds the files that it was stored with"):
            store.resolve(file, model_version=version, mmproj=mmproj)
    named = {"model_version": "v3", "mmproj": "tower.gguf"}
    assert store.import_model(file, **named) == store.import_model(file, **named) == store.resolve(file, **named)


def test_a_hook_makes_an_entry_for_each_mmproj():
    options = {"model_version": "v1", "variant": "Hook"}
    assert len({store.make_tag("./m.gguf", mmproj=each, **options) for each in (None, "none", "tower.gguf")}) == 3


def test_a_file_is_imported_with_its_projector(tmp_path):
    folder = write_files(tmp_path / "files", files := gguf_files(f"{TWO_MODELS} mmproj-a-4b-f16 mmproj-a-12b-f16"))
    model = store.resolve(folder / "a-4b-Q8_0.gguf")
    assert model.projector == folder / "mmproj-a-4b-f16.gguf"
    write_files(folder, gguf_files("another mmproj-a-4b-bf16"))
    with model.files.reading():  # What appears beside it does not disturb a model that is being served.
        (folder / "mmproj-a-4b-bf16.gguf").unlink()
    stored = store.import_model(model.path)
    assert read_files(stored.path.parent) == {name: files[name] for name in files if "4b" in name}
    assert store.resolve(stored.tag).files.projector == stored.path.with_name("mmproj-a-4b-f16.gguf")
    model.projector.write_bytes(b"GGUF, trained further")
    assert store.resolve(model.path).tag != model.tag
    with pytest.raises(ModelLoadError, match="an mmproj, and no language model"):
        store.import_model(model.projector)


def test_a_named_projector_may_lie_anywhere(tmp_path):
    folder = write_files(tmp_path, gguf_files("a/model a/mmproj-F16 a/tower b/model") | model_files())
    file = folder / "a/model.gguf"
    assert store.resolve(file, mmproj="tower.gguf").projector == folder / "a/tower.gguf"
    assert store.resolve(file, mmproj="none").projector is None
    stored = store.import_model(file, mmproj=str(other := folder / "b/model.gguf"))
    assert read_files(stored.path.parent) == {"model.gguf": file.read_bytes(), "mmproj.gguf": other.read_bytes()}
    with pytest.raises(NotFoundError, match="no mmproj file at"):
        store.resolve(file, mmproj="missing.gguf")
    with pytest.raises(ValidationError, match="not a GGUF model"):
        store.resolve(folder, mmproj=str(other))


def test_ollamas_projector_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    pull_into(tmp_path, projector=b"GGUF tower")
    model, stored = store.resolve("ollama:tiny"), store.import_model("ollama:tiny")
    assert model.projector.read_bytes() == stored.projector.read_bytes() == b"GGUF tower"
    model.projector.unlink()
    assert store.resolve("ollama:tiny").projector is None
    assert store.resolve(stored.tag).projector.is_file()


def test_a_checkpoint_keeps_its_processors_files(hub):
    names = ("preprocessor_config.json", "processor_config.json", "chat_template.json", "chat_template.jinja")
    hub.add("org/model", files := model_files() | dict.fromkeys(names, b"{}"))
    assert read_files(store.resolve("org/model").path) == files
