"""The names by which `openllm serve` offers what is stored, and a pull that is given up."""

import asyncio
import contextlib

import filelock

from openllm import store
from openllm.server.catalog import pulling
from openllm.server.catalog.survey import Survey, _pinned
from openllm.settings import CatalogSettings
from openllm.store import entries, layout
from tests.support.server import eventually
from tests.support.store import model_files, write_files


def survey(**settings):
    return Survey([], {}, CatalogSettings(**settings), 2**30)


def test_each_version_has_a_name_that_loads_that_version_without_the_hub(hub, tmp_path):
    old = hub.add("org/model", model_files(0))
    store.import_model("org/model")
    hub.add("org/model", model_files(1))
    newest = store.import_model("org/model")
    hub.add("org/model-GGUF", {f"model.{quant}.gguf": b"GGUF" + quant.encode() for quant in ("Q8_0", "Q4_K_M")})
    usual, _ = (store.import_model(f"org/model-GGUF:{quant}") for quant in ("Q4_K_M", "Q8_0"))
    for seed in (2, 3):
        store.import_model(write_files(tmp_path / "tuned", model_files(seed)), model_version=f"v{seed}")
    hub.requests.clear()

    offers = survey().offers()
    names = {"org/model", f"org/model:{old[:7]}", "org/model-GGUF:Q4_K_M", "org/model-GGUF:Q8_0", "tuned", "tuned:v2"}
    assert {model.name for model in offers.models} == names
    for name, meant in [("ORG/model:latest", newest), (newest.tag, newest), ("hf.co/org/model-GGUF", usual)]:
        assert offers.choose(name, None).model.tag == meant.tag
    for model in offers.models:
        keywords = _pinned(entries.find(model.tag).model)
        assert store.resolve(**keywords).tag == model.tag
    assert hub.requests == []
    assert survey(stored_models=False).offers().models == ()


def test_a_pull_that_is_given_up_stops_and_goes_on_later(hub):
    hub.add("org/model", model_files())
    hub.max_bytes_per_reply = 100

    async def first_step():
        async with contextlib.aclosing(pulling.pull("org/model")) as steps:
            async for progress in steps:
                if progress.completed:
                    break
        return progress

    progress = asyncio.run(first_step())
    assert 0 < progress.completed < progress.total
    eventually(lambda: not any(map(is_locked, layout.locks_dir().glob("*.lock"))))
    assert store.list_models() == []
    hub.max_bytes_per_reply = None
    store.import_model("org/model")
    assert hub.downloads[-1][1] >= progress.completed


def is_locked(file):
    with contextlib.suppress(filelock.Timeout), filelock.FileLock(file, timeout=0):
        return False
    return True
