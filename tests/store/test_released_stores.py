"""What release 1.0 stored, made here by its own code."""

import json
import os
import re
import shutil
import sys

import pytest

from openllm import store
from openllm.bundle.manifest import Manifest
from openllm.store import copying, entries, pins
from openllm_core import ModelLoadError, ValidationError
from tests.support.bentos import ADAPTER_FILES
from tests.support.checkout import FOLDERS, RELEASE, check_out, run
from tests.support.hub import Hub
from tests.support.store import model_files, read_files, weights, write_files

SHARDS = {f"model-0000{number}-of-00002.safetensors": weights(number) for number in (1, 2)}
INDEX = json.dumps({"weight_map": dict(enumerate(SHARDS))}).encode()
FILES = {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors.index.json": INDEX, **SHARDS}
FIRST = min(SHARDS)
HARMLESS = ["nothing", "touch", "folder edited", "replace", "delete"]
HARMFUL = ["overwrite", "overwrite with the same time", "overwrite, folder edited"]
CRAMPED = ["no room", "no write access"]

_STORE_ALL = """
import json, sys
import openllm
from openllm import store
assert openllm.__file__.startswith(sys.argv[1]), openllm.__file__
for folder in sys.argv[2:]:
    store.import_model(f"./{folder}", model_version="v1")
store.import_model("./m.gguf", model_version="v1")
store.import_model("org/model")
for folder in ("./hooked", "./last link"):
    store.import_with(store.import_model, folder, store.make_tag(folder, model_version="v1", variant="Hook"))
openllm.build("./built", adapter_map={"./lora": "a"}, bento_version="v1")
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The user's folders and the store. Each test has a model of its own there, since a copy would lose the links."""
    root, hub = tmp_path_factory.mktemp("released"), Hub()
    sources = [f"{folder}/src" for folder in FOLDERS.values()]
    check_out(RELEASE, root / "code")
    names = [*HARMLESS, *HARMFUL, *CRAMPED, "killed", "again", "removed", "renamed", "fixed", "old copy", "unproven"]
    for name in [*names, "hooked", "last link", "built", "after removed", "after renamed"]:
        write_files(root / name, FILES)
    for file in (root / "fixed").iterdir():
        os.utime(file, (1, 1))
    for file in root.glob("after */*"):
        os.utime(file, (2, 2))
    write_files(root / "lora", ADAPTER_FILES)
    write_files(root, {"m.gguf": weights()})
    hub.add("org/model", model_files())
    variables = {
        "PYTHONPATH": os.pathsep.join(str(root / "code" / source) for source in sources),
        "BENTOML_HOME": str(root / "home"),
        "HF_HUB_CACHE": str(root / "hub-cache"),
        "HF_ENDPOINT": hub.url,
        "CUDA_VISIBLE_DEVICES": "",
    }
    try:
        run(sys.executable, "-c", _STORE_ALL, root / "code", *names, cwd=root, env=os.environ | variables)
    finally:
        hub.close()
    return root


@pytest.fixture(autouse=True)
def its_home(released, home, monkeypatch):
    monkeypatch.setenv("BENTOML_HOME", str(released / "home"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(released)


def change(folder, how):
    file = folder / FIRST
    status = file.stat()
    assert status.st_nlink == 2, "the release linked it"
    if how == "replace":
        file.unlink()
    if how.startswith(("overwrite", "replace")):
        file.write_bytes(weights(9))
    if how == "delete":
        shutil.rmtree(folder)
    elif how not in ("nothing", "folder edited"):
        os.utime(file, ns=(0, status.st_mtime_ns if "same time" in how else status.st_mtime_ns + 10**9))
    if "edited" in how:
        write_files(folder, {"config.json": b'{"edited": 1}'})


def assert_detached(model, folder, files=FILES):
    write_files(folder, dict.fromkeys(files, b"overwritten"))
    assert read_files(store.resolve(model.tag).path) == files
    assert not model.files.may_change


@pytest.mark.parametrize("how", HARMLESS)
def test_a_linked_entry_opens_whole_and_is_detached(released, how):
    change(released / how, how)
    assert_detached(store.resolve(f"./{how}", model_version="v1"), released / how)


@pytest.mark.parametrize("how", HARMFUL)
def test_a_linked_entry_that_was_overwritten_never_passes_for_its_version(released, how):
    change(released / how, how)
    with pytest.raises(ModelLoadError, match="since been overwritten"):
        store.resolve(f"./{how}", model_version="v1")


@pytest.mark.parametrize("how", ["removed", "renamed"])
def test_an_older_folder_that_takes_the_name_leaves_the_entry_whole(released, how):
    folder = released / how
    shutil.rmtree(folder) if how == "removed" else folder.rename(released / "renamed.v1")
    (released / f"after {how}").rename(folder)
    assert_detached(store.resolve(f"./{how}", model_version="v1"), folder)


def test_other_weights_with_the_same_fixed_time_never_pass(released):
    write_files(released / "fixed", FILES | {FIRST: weights(9), "config.json": b'{"new": 1}'})
    for file in (released / "fixed").iterdir():
        os.utime(file, (1, 1))
    with pytest.raises(ModelLoadError, match="since been overwritten"):
        store.resolve("./fixed", model_version="v1")


def test_a_small_file_with_another_old_time_says_nothing_of_the_weights(released):
    os.utime(released / "old copy/tokenizer.json", (1, 1))
    assert_detached(store.resolve("./old copy", model_version="v1"), released / "old copy")


def test_the_advice_for_weights_that_cannot_be_proven_keeps_them(released):
    for file in (released / "unproven").iterdir():
        file.touch()
    shutil.rmtree(released / "unproven")
    with pytest.raises(ModelLoadError, match="may be the only copy") as refusal:
        store.resolve("./unproven", model_version="v1")
    assert "prune" not in str(refusal.value)
    path = re.search("`openllm import (.*)`", str(refusal.value))[1]
    run(sys.executable, "-m", "openllm", "import", path)
    (kept,) = [entry for entry in entries.find_all() if entry.marker.model_id == path]
    assert read_files(store.resolve(kept.tag).path) == FILES


def test_a_hook_does_not_run_over_the_only_copy(released):
    tag = store.make_tag("./last link", model_version="v1", variant="Hook")
    change(released / "last link", "touch")
    for file in (released / "last link").iterdir():
        file.unlink()
    for source in entries.find_all():  # The hook's own import holds a link too.
        if source.marker.model_id == str(released / "last link") and source.tag != tag:
            entries.remove(source.tag)
    with pytest.raises(ModelLoadError, match="may be the only copy"):
        store.import_with(store.import_model, "./last link", tag)
    assert read_files(entries.find(tag).root) == FILES


@pytest.mark.parametrize("want", CRAMPED)
def test_a_linked_entry_that_cannot_be_copied_is_verified_and_served(released, want, monkeypatch, caplog):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    if want == "no room":
        monkeypatch.setattr(copying, "_clone", lambda *_: False)
        monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=0))
    else:
        monkeypatch.setattr(entries, "locked", refuse)  # Permissions do not stop root, who may run the tests.
    change(released / want, "touch")
    model = store.resolve(f"./{want}", model_version="v1")
    assert (read_files(model.path), model.files.may_change) == (FILES, True)
    assert "cannot be copied" in caplog.text
    change(released / want, "overwrite")
    with pytest.raises(ModelLoadError, match="changed while"), model.files.reading():
        pass
    with pytest.raises(ModelLoadError, match="since been overwritten"):
        store.resolve(model.tag)


def test_a_kill_while_an_entry_is_detached_leaves_it_whole(released):
    code = f"""
import os, shutil
from openllm import store
def die_in_the_second(source, target):
    if source.name != {FIRST!r}:
        target.write_bytes(b"half")
        os._exit(9)
    copy(source, target)
copy, shutil.copyfile, store.copying._clone = shutil.copyfile, die_in_the_second, lambda *_: False
store.resolve("./killed", model_version="v1")
"""
    run(sys.executable, "-c", code, status=9)
    assert_detached(store.resolve("./killed", model_version="v1"), released / "killed")


def test_a_version_is_imported_again_only_with_the_same_files(released):
    assert store.import_model("./again", model_version="v1").tag.endswith(":v1")
    write_files(released / "again", {FIRST: weights(9)})
    with pytest.raises(ValidationError, match="holds other files"):
        store.import_model("./again", model_version="v1")


def test_a_touched_gguf_file(released):
    os.utime("m.gguf", (1, 1))
    model = store.resolve("./m.gguf", model_version="v1")
    write_files(released, {"m.gguf": b"overwritten"})
    assert model.path.read_bytes() == weights()


def test_a_hooks_entry(released):
    change(released / "hooked", "touch")
    tag = store.make_tag("./hooked", model_version="v1", variant="Hook")
    assert_detached(store.import_with(lambda *_: pytest.fail("it ran again"), "./hooked", tag), released / "hooked")


def test_a_hub_model_keeps_its_link_and_the_shared_cache_keeps_its_weights(released):
    model = store.resolve("org/model")
    (cached,) = released.glob("hub-cache/*/snapshots/*/model.safetensors")
    assert read_files(model.path) == model_files()
    assert (model.path / "model.safetensors").samefile(cached)
    run(sys.executable, "-m", "openllm", "prune", "--yes", "org/model")
    assert (model.path.exists(), cached.read_bytes()) == (False, weights())


def test_a_bento(released, monkeypatch):
    monkeypatch.setattr(pins, "_of_bento", {})
    bento = released / "home/bentos/built-service/v1"
    manifest = Manifest.read(bento / "src")
    change(released / "built", "touch")
    pins.pin(manifest.models, bento / "models")
    pins.pin(manifest.adapters, bento / "models", are_adapters=True)
    assert_detached(store.resolve("./built"), released / "built")
    adapter = store.resolve_adapter("./lora")
    write_files(released / "lora", dict.fromkeys(ADAPTER_FILES, b"overwritten"))
    assert read_files(adapter) == ADAPTER_FILES
