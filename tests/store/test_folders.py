"""Models in the user's own folders."""

import os
import shutil

import bentoml
import pytest

from openllm import store
from openllm.store import entries
from openllm.store.importing import import_adapter
from openllm_core import ModelLoadError, NotFoundError, ValidationError
from tests.support.bentos import ADAPTER_FILES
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
    file.write_bytes(weights()[:10_000] + b"new" + weights()[10_003:])
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert store.resolve("./m", model_version="v1").files.cache_dir != before


def test_a_gguf_file(here):
    write_files(here, {"m-Q4_0.gguf": weights(0), "big-m-Q4_0.gguf": weights(1), "blob": weights(2)})
    (here / "linked.gguf").symlink_to("blob")
    for name in ("m-Q4_0.gguf", "big-m-Q4_0.gguf", "linked.gguf"):
        assert store.resolve(name).files.path == here / name
        assert store.import_model(name).path.read_bytes() == (here / name).read_bytes()
    with pytest.raises(ModelLoadError, match="give the folder"):
        store.resolve("./blob")


def test_an_imported_version_outlives_its_folder(here):
    folder = write_files(here / "m", model_files() | {"optimizer.pt": b"x"})
    model = store.import_model("./m", model_version="V1")
    assert model.tag.endswith(":v1")
    assert store.import_model("./m", model_version="v1") == model
    (folder / "config.json").write_text("edited")
    with pytest.raises(ValidationError, match="choose another version"):
        store.import_model("./m", model_version="v1")
    shutil.rmtree(folder)
    assert store.resolve("./m", model_version="v1") == store.resolve(model.tag) == model
    assert read_files(model.path) == model_files()


def test_a_gguf_file_is_known_by_its_first_bytes(here):
    blob = write_files(here, {"sha256-abc123": b"GGUF" + weights()}) / "sha256-abc123"
    assert store.names_gguf("sha256-abc123")
    assert store.resolve("sha256-abc123").path == blob
    stored = store.import_model(blob, model_version="v1")
    assert (stored.format, stored.path.read_bytes()) == ("gguf", blob.read_bytes())


def test_a_gguf_file_that_is_named_is_taken_with_its_own_parts(here):
    parts = ["m-00001-of-00002.gguf", "m-00002-of-00002.gguf"]
    write_files(here, {name: weights(seed) for seed, name in enumerate(["m.gguf", *parts])})
    assert read_files(store.import_model("m.gguf").path.parent).keys() == {"m.gguf"}
    assert read_files(store.import_model(parts[1]).path.parent).keys() == set(parts)
    (here / parts[1]).unlink()
    with pytest.raises(ModelLoadError, match=f"lacks {parts[1]}"):
        store.resolve(parts[0])


@pytest.mark.parametrize("kind", ["safetensors", "legacy", "gguf", "adapter"])
def test_no_write_to_a_folder_reaches_its_stored_version(here, kind):
    files = {
        "safetensors": model_files(),
        "legacy": {"config.json": b"{}", "pytorch_model.bin": weights()},
        "gguf": {"m.gguf": weights()},
        "adapter": ADAPTER_FILES,
    }[kind]
    folder = write_files(here / "m", files)
    stored = import_adapter(folder) if kind == "adapter" else store.import_model(folder, model_version="v1")
    write_files(folder, {name: data[::-1] for name, data in files.items()})
    opened = store.resolve(stored.tag)
    assert read_files(opened.path.parent if kind == "gguf" else opened.path) == files
    assert not opened.files.may_change


def test_touching_a_folder_or_logging_into_it_makes_no_new_version(here):
    folder = write_files(here / "m", model_files())
    served, stored = store.resolve(folder), store.import_model(folder, model_version="v1")
    for file in folder.iterdir():
        os.utime(file, (1, 1))
    write_files(folder, {"log.txt": b"step 1", "scores.json": b"[]"})
    assert store.resolve(folder) == served
    assert store.import_model(folder, model_version="v1") == stored


def test_a_version_that_is_deleted_and_given_again_gets_a_new_cache(here):
    first = store.import_model(write_files(here / "m", model_files(0)), model_version="v1")
    bentoml.models.delete(first.tag)
    second = store.import_model(write_files(here / "m", model_files(1)), model_version="v1")
    assert first.tag == second.tag
    assert first.files.cache_dir != second.files.cache_dir


def test_a_folder_that_changes_while_it_is_imported_is_not_stored(here, monkeypatch):
    folder, copy = write_files(here / "m", model_files(0)), entries.copy_file

    def copy_then_save(*arguments):
        copy(*arguments)
        write_files(folder, model_files(1))

    monkeypatch.setattr(entries, "copy_file", copy_then_save)
    with pytest.raises(ModelLoadError, match="changed while"):
        store.import_model(folder, model_version="v1")
    assert store.list_models() == bentoml.models.list() == []


@pytest.mark.parametrize("version", ["latest", "my version", "../up", "v" * 64])
def test_a_version_must_fit_a_tag(here, version):
    with pytest.raises(ValidationError, match="cannot be a model's version"):
        store.import_model(write_files(here / "m", model_files()), model_version=version)


def test_a_version_is_imported_twice_from_a_folder_with_both_formats(here):
    folder = write_files(here / "m", model_files() | {"pytorch_model.bin": weights(1)})
    options = {"model_version": "v1", "serialisation": "legacy"}
    assert store.import_model(folder, **options).tag == store.import_model(folder, **options).tag
    write_files(folder, {"pytorch_model.bin": weights(2)})
    with pytest.raises(ValidationError, match="holds other files"):
        store.import_model(folder, **options)
