"""Downloads that break, hubs that do not answer, and imports that collide."""

import contextlib
import errno
import json
import os
import pathlib
import pty
import re
import shutil
import termios
import time
import types

import bentoml
import huggingface_hub
import pytest

from openllm import store
from openllm_core import ModelLoadError, NotFoundError
from tests.support.store import model_files, read_files, start_python


@pytest.fixture(autouse=True)
def repository(hub):
    hub.add("org/model", model_files())


def weight_offsets(hub):
    return [start for name, start in hub.downloads if name == "model.safetensors"]


def failure(kind, model_id="org/model"):
    """The one line with which resolving fails. Nothing partial may be listed after it."""
    with pytest.raises(kind) as caught:
        store.resolve(model_id)
    assert "\n" not in str(caught.value)
    assert (store.list_models(), bentoml.models.list()) == ([], [])
    return str(caught.value)


def assert_next_try_succeeds():
    assert read_files(store.resolve("org/model").path) == model_files()
    assert len(store.list_models()) == len(bentoml.models.list()) == 1


def test_dropped_connections_are_resumed_at_once(hub):
    hub.max_bytes_per_reply = 70_000
    assert_next_try_succeeds()
    assert weight_offsets(hub) == [0, 70_000, 140_000, 210_000, 280_000]


@pytest.mark.parametrize("ignores_ranges", [False, True])
def test_a_download_cut_halfway_is_resumed_by_the_next_try(hub, ignores_ranges):
    hub.cut_at = 150_000
    assert "try again to resume" in failure(ModelLoadError)
    hub.cut_at, hub.ignores_ranges, hub.downloads = None, ignores_ranges, []
    assert_next_try_succeeds()
    assert weight_offsets(hub) == [0 if ignores_ranges else 150_000]


def test_a_killed_download_is_resumed(hub, home):
    hub.cut_at, hub.hold_at_cut = 150_000, True
    with start_python("store.resolve('org/model')") as process:
        while not any(file.stat().st_size > 100_000 for file in home.rglob("*.incomplete")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        process.kill()
    assert store.list_models() == []
    hub.cut_at, hub.hold_at_cut, hub.downloads = None, False, []
    assert_next_try_succeeds()
    assert weight_offsets(hub)[0] > 100_000


def test_damaged_weights_are_never_stored(hub):
    hub.damaging = True
    assert "arrived damaged" in failure(ModelLoadError)
    hub.damaging = False
    assert_next_try_succeeds()


def test_a_model_too_big_for_the_disk_is_refused_before_its_download(hub):
    hub.claimed_size = 10**15
    assert "openllm prune" in failure(ModelLoadError)
    assert weight_offsets(hub) == []


def test_a_disk_that_fills_during_the_download():
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)); store.resolve('org/model')"
    last_line = start_python(f"import sys; sys.dont_write_bytecode = True; {code}").communicate()[1].splitlines()[-1]
    assert "ModelLoadError" in last_line
    assert "free space" in last_line
    assert store.list_models() == []
    assert_next_try_succeeds()


def test_a_disk_that_fills_while_the_entry_is_written(monkeypatch):
    usage = shutil.disk_usage

    def no_space(path):
        return usage(path)._replace(free=10) if "models" in pathlib.Path(path).parts else usage(path)

    with monkeypatch.context() as patch:
        patch.setattr("shutil.disk_usage", no_space)
        patch.setattr("openllm.store.copying._clone", lambda *_: False)
        assert "No space left" in failure(ModelLoadError)
    assert_next_try_succeeds()


def test_a_store_on_another_file_system_gets_a_copy(monkeypatch, caplog):
    def other_device(*_):
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))

    monkeypatch.setattr(pathlib.Path, "hardlink_to", other_device)
    assert_next_try_succeeds()
    assert "Copying" in caplog.text


def test_two_imports_at_once(hub):
    processes = [start_python("print(store.import_model('org/model').tag)") for _ in range(2)]
    results = [process.communicate() for process in processes]
    assert results == [(f"{store.list_models()[0].tag}\n", "")] * 2, "one tag, and no progress in a pipe"
    assert weight_offsets(hub) == [0]
    assert_next_try_succeeds()


def test_progress_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 100))
    process = start_python("store.resolve('org/model')", stderr=theirs)
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # Linux reports the other end's closing as an error
        while piece := os.read(ours, 4096):
            shown += piece
    os.close(ours)
    process.communicate()
    assert b"model.safetensors: 100%" in shown


@pytest.mark.parametrize("lost", [["openllm.json"], ["openllm.json", "model.yaml"], ["model.safetensors"]])
def test_an_entry_that_a_crash_left_is_repaired(lost):
    model = store.resolve("org/model")
    for name in lost:
        (model.path / name).unlink()
    if "openllm.json" in lost:
        assert store.list_models() == []
    assert_next_try_succeeds()


def test_a_damaged_entry_is_repaired_from_its_own_commit(hub):
    os.truncate(store.resolve("org/model").path / "model.safetensors", 10)
    hub.add("org/model", model_files(1))
    assert_next_try_succeeds()


def test_an_entry_of_a_later_format_is_left_alone():
    marker = store.resolve("org/model").path / "openllm.json"
    marker.write_text(json.dumps({"format_version": 2}))
    with pytest.raises(ModelLoadError, match="another version of OpenLLM"):
        store.resolve("org/model")
    store.prune()
    assert marker.exists()


@pytest.mark.parametrize("trouble", ["down", "stalled", "removed", "new version is cut"])
def test_a_stored_model_starts_whatever_the_hub_does(hub, trouble, caplog, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setenv("OPENLLM_USE_LOCAL_LATEST", "0")
    model = store.resolve("org/model")
    if trouble == "down":
        hub.close()
    elif trouble == "stalled":
        hub.stalled = True  # until the test ends
    elif trouble == "removed":
        hub.commits.clear()
    else:
        hub.add("org/model", model_files(1))
        hub.cut_at = 0
    assert store.resolve("org/model") == model
    assert f"Using {model.tag}" in caplog.text


@pytest.mark.parametrize("variable", ["HF_HUB_OFFLINE", "OPENLLM_USE_LOCAL_LATEST"])
def test_the_hub_is_not_asked_when_a_variable_says_so(hub, monkeypatch, variable):
    store.resolve("org/model")
    hub.add("org/model", model_files(1))
    latest = store.import_model("org/model")
    hub.add("org/model", model_files(2), revision="early")
    early = store.resolve("org/model:early")
    hub.requests.clear()
    monkeypatch.setenv(variable, "1")
    assert (store.resolve("org/model"), store.resolve("org/model:early")) == (latest, early)
    assert hub.requests == []


def test_offline_a_model_in_the_hubs_cache_is_enough(monkeypatch):
    for name in model_files():
        huggingface_hub.hf_hub_download("org/model", name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert_next_try_succeeds()


def test_weights_that_were_downloaded_refill_a_store_that_was_lost(hub):
    shutil.rmtree(store.resolve("org/model").path.parent)
    assert_next_try_succeeds()
    assert weight_offsets(hub) == [0]


def test_a_model_that_is_nowhere_on_disk(hub, monkeypatch):
    hub.close()
    assert f"Could not get org/model from {hub.url}" in failure(ModelLoadError)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "HF_HUB_OFFLINE is set" in failure(ModelLoadError)


STEPS = [
    ("GET", "/api/models/org/model"),
    *((method, name) for name in ("tokenizer.json", "model.safetensors") for method in ("HEAD", "GET")),
]


@pytest.fixture
def waits(monkeypatch):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    return waits


@pytest.mark.parametrize("status", [408, 429, 503])
@pytest.mark.parametrize("step", STEPS, ids=" ".join)
def test_a_busy_hub_is_waited_for(hub, waits, step, status):
    hub.refusals += [(*step, status, {})] * 4
    assert_next_try_succeeds()
    assert hub.refusals == []
    assert waits[:3] == [1, 2, 4]


@pytest.mark.parametrize("step", STEPS, ids=" ".join)
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, waits, step):
    hub.refusals += [(*step, 429, {"RateLimit": '"resolvers";r=0;t=55'})] * 2
    assert_next_try_succeeds()
    assert max(waits) >= 55


@pytest.mark.parametrize("step", STEPS, ids=" ".join)
def test_a_hub_that_stays_busy_is_named_as_the_cause(hub, waits, step):
    hub.refusals += [(*step, 503, {})] * 50
    assert failure(ModelLoadError).endswith("(503: Service Unavailable): try again later.")


@pytest.mark.parametrize("step", STEPS, ids=" ".join)
@pytest.mark.parametrize(
    ("status", "reason"),
    [
        (401, 'User Access Token "laptop" is expired'),
        (401, "Invalid credentials in Authorization header"),
        (403, "This file is not available in your region"),
    ],
)
def test_a_refusal_gives_the_hubs_own_reason(hub, step, status, reason):
    hub.refusals += [(*step, status, {"X-Error-Message": reason})] * 2
    message = failure((ModelLoadError, NotFoundError))
    assert f"({status}: {reason})" in message
    assert step == STEPS[0] or f"{step[1]} of org/model" in message
    assert not re.search("spelling|network|Did you mean", message)


def test_a_file_too_large_for_plain_http_is_left_to_the_client(hub, home, monkeypatch):
    limits = {"HF_HUB_DOWNLOAD_TIMEOUT": 10, "MAX_HTTP_DOWNLOAD_SIZE": 1000}
    monkeypatch.setattr("openllm.store.download.constants", types.SimpleNamespace(**limits))
    assert_next_try_succeeds()
    assert list(hub.cache.rglob("*.safetensors")) == []
    store.prune()
    assert [file for file in home.rglob("*") if file.is_file() and file.stat().st_size > 1000] == []


def test_a_gated_model(hub, monkeypatch):
    hub.tokens["org/model"] = "hf_accepted"
    assert f"is gated: accept its terms at {hub.url}/org/model, then set HF_TOKEN" in failure(ModelLoadError)
    monkeypatch.setenv("HF_TOKEN", "hf_accepted")
    assert_next_try_succeeds()


@pytest.mark.parametrize(("typed", "meant"), [("facebook/opt-125", "facebook/opt-125m"), ("lama", "llama")])
def test_a_misspelt_id(typed, meant, monkeypatch):
    message = failure(NotFoundError, typed)
    assert "check the spelling" in message
    assert message.endswith(f"Did you mean {meant!r}?")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert failure(ModelLoadError, typed).endswith(f"Did you mean {meant!r}?")
