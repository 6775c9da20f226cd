"""The prefix cache on disk, through the backend and a server."""

import errno
import json
import logging
import os
import random
import shutil
import stat
import threading
from contextlib import closing

import attrs
import pytest

from openllm import store
from openllm.store import layout
from openllm_core.exceptions import UnsupportedError
from tests.support.backends import generate, open_backend, outputs_of, request
from tests.support.families import family_checkpoint
from tests.support.puppet import save_puppet
from tests.support.server import ServerProcess
from tests.support.tiny import tiny_adapter

PROMPT = random.Random(0).choices(range(3, 259), k=200)


@pytest.fixture(params=["llama", "gemma3", "qwen3_5"])
def path(request, tmp_path):
    return family_checkpoint(tmp_path / "checkpoint", request.param)


@pytest.fixture
def llama(tmp_path):
    return family_checkpoint(tmp_path / "checkpoint", "llama")


def ask(backend, prompt=PROMPT, salt=b"", adapter=None):
    (events,) = generate(backend, attrs.evolve(request(prompt, adapter=adapter, ignore_eos=True), cache_salt=salt))
    return events[0].num_cached_tokens, outputs_of(events)


def ask_once(path, *arguments, **settings):
    with closing(open_backend(path, path.parent, **{"disk_cache_size": "1GiB", "threads": 1} | settings)) as backend:
        return ask(backend, *arguments)


def files_of(path):
    return sorted((path.parent / "model" / layout.PREFIXES).glob("*"))


def test_nothing_is_kept_unless_asked_for_and_then_only_for_its_owner(llama):
    ask_once(llama, disk_cache_size=None)
    assert not files_of(llama)
    ask_once(llama)
    files = files_of(llama)
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert stat.S_IMODE(files[0].parent.stat().st_mode) == 0o700


def test_a_disk_that_fails_and_a_lack_of_descriptors_stop_no_request(llama, monkeypatch):
    _, expected = ask_once(llama)
    real_stat = os.stat

    def failing_stat(path, *arguments, **options):
        if layout.PREFIXES in str(path):
            raise OSError(errno.EIO, "Input/output error")
        return real_stat(path, *arguments, **options)

    def no_descriptor():
        raise OSError(errno.EMFILE, "Too many open files")

    with closing(open_backend(llama, llama.parent, disk_cache_size="1GiB", threads=1)) as backend:
        monkeypatch.setattr(os, "stat", failing_stat)
        monkeypatch.setattr("openllm.engine.cache.budget.available_memory", no_descriptor)
        assert ask(backend) == (0, expected)


@pytest.mark.parametrize("damage", ["torn", "longer", "flipped", "swapped", "empty", "folder"])
def test_a_file_that_is_not_whole_is_a_miss(path, damage):
    _, expected = ask_once(path)
    num_cached, _ = ask_once(path)
    assert num_cached >= 176
    contents = [file.read_bytes() for file in files_of(path)]
    for file, own, other in zip(files_of(path), contents, [*contents[1:], contents[0]], strict=True):
        file.unlink()
        spoilt = {"torn": own[:-20], "longer": own + b"\0", "flipped": bytes([own[0] ^ 1]) + own[1:], "swapped": other}
        file.mkdir() if damage == "folder" else file.write_bytes(spoilt.get(damage, b""))
    assert ask_once(path) == (0, expected)
    assert ask_once(path) == (0 if damage == "folder" else num_cached, expected)


def test_all_that_changes_the_bits_and_the_caller_are_in_the_key(llama, tmp_path):
    adapters = [{"a": tiny_adapter(tmp_path / f"lora{seed}", llama, seed=seed)} for seed in (0, 1)]
    variants = [
        ((), {}),
        ((PROMPT, b"another key"), {}),
        ((), {"quantize": "int8"}),
        ((), {"dtype": "bfloat16"}),
        ((), {"kv_cache_dtype": "float32"}),
        ((), {"draft": llama}),
        *(((PROMPT, b"", "a"), {"adapters": each}) for each in adapters),
    ]
    for expected in (0, 192):
        assert [ask_once(llama, *arguments, **settings)[0] for arguments, settings in variants] == [expected] * 8
    config = json.loads((llama / "config.json").read_text())
    (llama / "config.json").write_text(json.dumps(config | {"rope_parameters": {"rope_theta": 99.0}}))
    assert ask_once(llama)[0] == 0
    family_checkpoint(llama, "llama", seed=1)
    for packed in tmp_path.glob("model/*.packed"):
        packed.unlink()
    assert ask_once(llama)[0] == 0


def test_the_least_recently_used_goes_first_and_from_its_end(llama):
    prompts = [[seed, *PROMPT] for seed in range(3, 6)]
    ask_once(llama, prompts[0])
    limit = int(2.6 * layout.size_of(files_of(llama)[0].parent))
    for prompt in (prompts[1], prompts[0], prompts[2]):
        ask_once(llama, prompt, disk_cache_size=limit)
        assert sum(file.stat().st_size for file in files_of(llama)) <= limit
    first, second, third = (ask_once(llama, prompt)[0] for prompt in prompts)
    assert first == third == 192 > second > 0


def test_of_a_prompt_that_is_larger_than_the_limit_the_start_is_kept(llama):
    ask_once(llama, disk_cache_size=20_000)
    assert 0 < ask_once(llama)[0] == 16 * (20_000 // files_of(llama)[0].stat().st_size) < 192


def test_two_models_that_run_at_once_share_it_within_the_limit(path):
    settings, prompts = {"disk_cache_size": 2_000_000, "threads": 1}, [[seed, *PROMPT] for seed in range(3, 63)]
    expected = ask_once(path, prompts[-1], disk_cache_size=None)[1]

    def serve(own):
        with closing(open_backend(path, path.parent, **settings)) as backend:
            for prompt in own:
                ask(backend, prompt)

    threads = [threading.Thread(target=serve, args=(prompts[start::2],)) for start in (0, 1)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert 1_000_000 < sum(file.stat().st_size for file in files_of(path)) <= 2_000_000
    assert ask_once(path, prompts[-1])[1] == expected


def test_a_block_that_is_reused_while_it_is_written_is_not_saved(llama):
    other = PROMPT[::-1]
    with closing(open_backend(llama, llama.parent, disk_cache_size="1GiB", kv_cache_size=60_000, threads=1)) as backend:
        disk, has_begun, may_go_on = backend._thread._engine.scheduler.cache._disk, threading.Event(), threading.Event()
        copies = disk._copies
        disk._copies = lambda *arguments: has_begun.set() or (may_go_on.wait() and copies(*arguments))
        _, expected = ask(backend)
        assert has_begun.wait(60)
        ask(backend, other)
        may_go_on.set()
    assert ask_once(llama) == (0, expected)
    assert ask_once(llama, other)[0] == 192


def test_a_disk_that_fails_is_one_warning_and_costs_no_request(llama, caplog):
    with closing(open_backend(llama, llama.parent, disk_cache_size="1GiB", threads=1)) as backend:
        folder = llama.parent / "model" / layout.PREFIXES
        shutil.rmtree(folder)
        folder.touch()
        assert ask(backend)[1] == ask(backend)[1]
    assert ["not being saved" in record.message for record in caplog.records if record.levelno >= logging.WARNING] == [
        True
    ]


@pytest.mark.parametrize("settings", [{"runner": "paged"}, {"name": "ctranslate"}])
def test_what_cannot_keep_it_says_so(llama, settings):
    with pytest.raises(UnsupportedError, match=r"disk.cache.size"):
        ask_once(llama, **settings)


def test_a_server_finds_each_keys_own_prompts_again_until_they_are_pruned(tmp_path):
    path = save_puppet(tmp_path)

    def num_cached(*keys):
        with ServerProcess(path, disk_cache_size="1GiB", api_key=["first", "second"]) as server:
            body = {"prompt": list(range(3, 123)), "max_tokens": 1}
            replies = [
                server.http.post("/v1/completions", json=body, headers={"Authorization": f"Bearer {key}"})
                for key in keys
            ]
            server.process.terminate()
            server.process.wait()
        return [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

    assert num_cached("first") == [0]
    assert num_cached("second", "first") == [0, 112]
    (model,) = store.list_models(path)
    assert 0 < model.model_dump()["prompts_size"] < model.derived_size
    store.prune(path, derived_only=True)
    assert num_cached("first") == [0]
