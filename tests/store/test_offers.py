"""How `openllm serve` offers what is stored, and what its pulls and deletions may touch."""

import asyncio
import contextlib

import filelock
import pytest

from openllm import store
from openllm.server.access import Record
from openllm.server.catalog import pulling
from openllm.server.catalog.catalog import Catalog
from openllm.server.catalog.models_file import Declaration
from openllm.server.catalog.survey import Survey, _pinned
from openllm.server.errors import Failure
from openllm.server.exchange import Exchange
from openllm.server.http.dialects import native
from openllm.settings import CatalogSettings, ServerSettings
from openllm.store import entries, layout
from openllm.store.marker import MARKER
from openllm_core.exceptions import ValidationError
from tests.support.server import eventually
from tests.support.store import model_files, write_files

EMBEDDER = {"modules.json": b'[{"type": "sentence_transformers.models.Pooling", "path": ""}]'}


def survey(tables=None, shared=None, **settings):
    declarations = [Declaration(name=name, keywords=keywords) for name, keywords in (tables or {}).items()]
    return Survey(declarations, shared or {}, CatalogSettings(**settings), 2**30)


def catalog_of(tables=None):
    find_offers = survey(tables).offers
    return Catalog(find_offers(), ServerSettings(), CatalogSettings(allow_pull=True), find_offers)


def tiny(hub, repo, seed=0, **more):
    """Its weights are not read until it is loaded."""
    hub.add(repo, {"config.json": b"{}", "pytorch_model.bin": b"%d" % seed, **more})
    return store.import_model(repo)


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


@pytest.mark.parametrize("marker", [b"", b"null", b"[]", b'{"format_version": 1}', b'{"format_version": 99}', None])
def test_a_broken_entry_hides_no_other(hub, marker):
    tiny(hub, "org/sound")
    (file := tiny(hub, "org/broken").path / MARKER).unlink()
    file.mkdir() if marker is None else file.write_bytes(marker)
    assert [model.name for model in survey().offers().models] == ["org/sound"]


def test_no_other_model_stands_in_for_a_default_that_is_missing(hub, tmp_path):
    tiny(hub, "org/embedder", **EMBEDDER)
    missing, present = {"model_id": str(tmp_path / "gone")}, {"model_id": "org/embedder"}
    assert survey({"first": present, "second": missing}).offers().choose(None, "embeds").name == "first"
    with pytest.raises(ValidationError, match="first cannot be loaded, and may be the default model"):
        survey({"first": missing, "second": present}).offers().choose(None, "embeds")


def test_a_shared_disk_cache_passes_over_a_model_that_would_refuse_it(hub):
    tiny(hub, "org/model")
    size = {"disk_cache_size": 2**30}
    offers = survey({"own": {"model_id": "org/model", **size}}, size).offers()
    found = {model.name: (model.problem, "disk_cache_size" in model.keywords) for model in offers.models}
    assert found == {"own": (None, True), "org/model": (None, False)}


def test_adapters_are_listed_without_a_load(hub, tmp_path):
    tables = {}
    for name in ("poet", "pirate"):
        files = {"adapter_config.json": b'{"peft_type": "LORA"}', "adapter_model.safetensors": b"0"}
        adapters = {str(write_files(tmp_path / name, files)): name}
        tables[f"for-{name}"] = {"model_id": tiny(hub, f"org/{name}").model_id, "adapter_map": adapters}
    listed = asyncio.run(native.adapters(Exchange(catalog_of(tables), Record("id")), None))
    assert listed == [{"name": "poet", "type": "lora"}, {"name": "pirate", "type": "lora"}]


def test_a_failed_load_does_not_count_against_the_next_version(hub):
    async def reason(catalog):
        with pytest.raises(Failure) as caught:
            async with catalog.hold((await catalog.find("org/model")).model):
                pass
        return caught.value.message

    async def ask_twice(catalog):
        for seed in range(2):
            stored = tiny(hub, "org/model", seed)
            (stored.path / "config.json").write_text("{ }")
            assert stored.tag in await reason(catalog)

    asyncio.run(ask_twice(catalog_of()))


def test_a_draft_model_of_the_file_is_not_deleted(hub):
    for name in ("large", "draft", "spare"):
        tiny(hub, f"org/{name}")

    async def delete(catalog):
        await catalog.delete("org/spare")
        with pytest.raises(ValidationError, match="needs org/draft, as chat"):
            await catalog.delete("org/draft")

    asyncio.run(delete(catalog_of({"chat": {"model_id": "org/large", "draft_model": "org/draft"}})))
    assert {model.model_id for model in store.list_models()} == {"org/large", "org/draft"}


def test_a_pulls_revision_leads_to_no_folder(hub, tmp_path):
    commit = tiny(hub, "org/model").tag.partition(":")[2]
    write_files(tmp_path / "private", model_files())

    async def pull():
        return [each async for each in catalog_of().pull(f"org/model:{commit}/../../../../private")]

    with pytest.raises(ValidationError, match="not a Hugging Face id"):
        asyncio.run(pull())
    assert len(store.list_models()) == 1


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
