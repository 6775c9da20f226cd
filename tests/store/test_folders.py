"""Models in the user's own folders."""

import os
import shutil

import bentoml
import pytest

from openllm import store
from openllm_core import ModelLoadError, NotFoundError, ValidationError
from tests.support.store import model_files, read_files, weights, write_files


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, hub):
    folder = tmp_path / "work"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        *[("./m", "m"), ("m", "m"), ("a/b/", "a/b"), ("org/model", "org/model"), ("~/m", "m"), ("llama", "llama")],
        *[("My Model", "My Model"), ("模型", "模型"), ("run:3", "run:3"), ("[v1]", "[v1]"), (".", ".")],
    ],
)
def test_a_folder_is_served_where_it_lies(here, hub, typed, name):
    folder = write_files(here / name, model_files())
    model = store.resolve(typed)
    assert (model.files.path, model.in_store) == (folder, False)
    assert str(bentoml.Tag.from_str(model.tag)) == model.tag
    assert not model.files.cache_dir.is_relative_to(here)
    assert (hub.requests, store.list_models(), bentoml.models.list()) == ([], [], [])


def test_a_link_is_its_target_and_nothing_is_written_there(here):
    folder = write_files(here / "real", model_files())
    (here / "link").symlink_to(folder)
    folder.chmod(0o555)
    modified = folder.stat().st_mtime_ns
    assert store.resolve("link") == store.resolve(folder)
    store.import_model("link")
    assert folder.stat().st_mtime_ns == modified
    folder.chmod(0o755)


@pytest.mark.parametrize("version", [None, "v1"])
def test_two_folders_with_one_name_share_nothing(here, version):
    folders = [write_files(here / parent / "model", model_files(seed)) for seed, parent in enumerate("ab")]
    first, second = (store.import_model(folder, model_version=version) for folder in folders)
    assert first.tag != second.tag
    assert (read_files(first.path), read_files(second.path)) == (model_files(0), model_files(1))


@pytest.mark.parametrize("typed", ["org/model", "gpt2"])
def test_an_unrelated_folder_does_not_hide_a_hub_model(here, hub, typed):
    (here / typed.partition("/")[0]).mkdir()
    hub.add("org/model", model_files())
    hub.add("openai-community/gpt2", model_files())
    assert store.resolve(typed).in_store


@pytest.mark.parametrize("typed", ["./m", "/no/m", "~/m", "a/b/", "a/b/c", "My Model", "model.gguf", r"C:\models\m"])
def test_a_missing_path_is_reported_as_a_path(hub, typed):
    with pytest.raises(NotFoundError, match="no file or folder at /"):
        store.resolve(typed)
    assert hub.requests == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"notes.txt": b""}, "holds no model"),
        ({"config.json": b"{}"}, "needs model.safetensors or pytorch_model.bin"),
        ({"config.json": b"{}", "model.safetensors": b"version https://git-lfs.github.com/spec/v1\n"}, "git lfs pull"),
        ({"config.json": b"{}", "model.safetensors.index.json": b'{"weight_map": {"w": "part"}}'}, "lacks part"),
        ({"config.json": b"{}", "model.safetensors.index.json": b"{"}, "is damaged"),
    ],
)
def test_an_incomplete_folder_says_what_it_lacks(here, files, message):
    with pytest.raises(ModelLoadError, match=message):
        store.resolve(write_files(here / "m", files))


def test_an_index_with_a_byte_order_mark(here):
    index = b'\xef\xbb\xbf{"weight_map": {"w": "a.safetensors"}}\r\n'
    files = {"config.json": b"{}", "model.safetensors.index.json": index, "a.safetensors": weights()}
    assert read_files(store.import_model(write_files(here / "m", files)).path) == files


def test_new_weights_get_a_new_cache_even_with_the_same_size_and_time(here):
    file = write_files(here / "m", model_files()) / "model.safetensors"
    before, status = store.resolve("./m", model_version="v1").files.cache_dir, file.stat()
    assert store.resolve("./m").files.cache_dir == before
    file.write_bytes(weights(1))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert store.resolve("./m", model_version="v1").files.cache_dir != before


def test_a_gguf_file(here):
    write_files(here, {"m-Q4_0.gguf": weights(0), "big-m-Q4_0.gguf": weights(1), "blob": weights(2)})
    (here / "linked.gguf").symlink_to("blob")
    for name in ("m-Q4_0.gguf", "big-m-Q4_0.gguf", "linked.gguf"):
        assert store.resolve(name).files.path == here / name
        assert store.import_model(name).path.samefile(here / name)
    with pytest.raises(ModelLoadError, match="give the folder"):
        store.resolve("./blob")


def test_an_imported_version_outlives_its_folder(here):
    folder = write_files(here / "m", model_files() | {"optimizer.pt": b"x"})
    model = store.import_model("./m", model_version="V1")
    assert model.tag.endswith(":v1")
    assert (model.path / "model.safetensors").samefile(folder / "model.safetensors")
    assert store.import_model("./m", model_version="v1") == model
    (folder / "config.json").write_text("edited")
    with pytest.raises(ValidationError, match="choose another version"):
        store.import_model("./m", model_version="v1")
    shutil.rmtree(folder)
    assert store.resolve("./m", model_version="v1") == store.resolve(model.tag) == model
    assert read_files(model.path) == model_files()


def test_weights_overwritten_through_the_link_never_pass_for_the_old_version(here):
    folder = write_files(here / "m", model_files())
    os.utime(folder / "model.safetensors", (1, 1))
    store.import_model(folder, model_version="v1")
    (folder / "model.safetensors").write_bytes(weights(1))
    with pytest.raises(ModelLoadError, match="have changed"):
        store.resolve(folder, model_version="v1")


@pytest.mark.parametrize("version", ["latest", "my version", "../up", "v" * 64])
def test_a_version_must_fit_a_tag(here, version):
    with pytest.raises(ValidationError, match="cannot be a model's version"):
        store.import_model(write_files(here / "m", model_files()), model_version=version)
