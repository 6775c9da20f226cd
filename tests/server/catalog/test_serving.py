"""`openllm serve` and its commands, on a real server whose budget holds one chat model and its two encoders."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import transformers

import openllm as library
from openllm.server.catalog.catalog import RETRY_SECONDS
from openllm_client import HTTPClient
from tests.support.hub import Hub
from tests.support.models import MINILM, SMOLLM
from tests.support.program import openllm
from tests.support.server import CatalogProcess, eventually
from tests.support.store import read_files
from tests.support.tiny import tiny_checkpoint
from tests.support.wire import ENDLESS, HELLO, events, refusal, send

FILE = """
[models.first]
model_id = "./a"
aliases = ["gpt-4o"]
max_tokens = 6

[models.second]
model_id = "./b"
max_tokens = 4

[models.vectors]
model_id = "./embedder"

[models.judge]
model_id = "./reranker"

[models.huge]
model_id = "./a"
kv_cache_size = "1TiB"

[models.damaged]
model_id = "./damaged"

[models.faulty]
model_id = "./a"
llm_class = "faulty_llm:FaultyLLM"

[models.missing]
model_id = "./nowhere"
"""
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("catalog")
    for seed, name in enumerate("ab"):
        tiny_checkpoint(folder / name, "llama", tokenizer=SMOLLM, seed=seed, max_position_embeddings=32768)
    tiny_checkpoint(folder / "embedder", "bert", tokenizer=MINILM, auto_class=transformers.AutoModel)
    classifier = transformers.AutoModelForSequenceClassification
    tiny_checkpoint(folder / "reranker", "bert", tokenizer=MINILM, auto_class=classifier, num_labels=1)
    weights = shutil.copytree(folder / "a", folder / "damaged") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    (folder / "models.toml").write_text(FILE)
    return folder


@pytest.fixture(scope="module")
def hub(folder):
    hub = Hub()
    hub.add("org/tiny", read_files(folder / "b"))
    yield hub
    hub.close()


@pytest.fixture(scope="module")
def variables(folder, hub):
    return {
        "BENTOML_HOME": str(folder / "home"),
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(folder / "cache"),
        "HF_HUB_OFFLINE": "",
    }


@pytest.fixture(scope="module")
def catalog(folder, variables):
    # The variables suit only the chat models, and no model at all.
    env = variables | {"OPENLLM_MAX_MODEL_LEN": "16384", "OPENLLM_DRAFT_MODEL": "org/none"}
    settings = {"memory_budget": "420MiB", "max_wait": 0.2, "allow_pull": True}
    with CatalogProcess(
        models_file=folder / "models.toml", env=env, cwd=Path(__file__).parents[1], **settings
    ) as process:
        yield process


@pytest.fixture(scope="module")
def answers(folder):
    """What each model says alone."""
    texts = {}
    for name, path, limit in [("first", "a", 6), ("second", "b", 4)]:
        with library.LLM(folder / path, max_tokens=limit, **GREEDY) as llm:
            texts[name] = llm.generate("Hello").outputs[0].text
    assert not texts["first"].startswith(texts["second"])
    return texts


def complete(catalog, model):
    return catalog.http.post("/v1/completions", json={"model": model, "prompt": "Hello", **GREEDY})


def text_of(response):
    return response.raise_for_status().json()["choices"][0]["text"]


def loaded(catalog):
    return {name for name, each in catalog.models().items() if each["state"] == "loaded" and not each["alias_of"]}


def command(catalog, *arguments):
    return openllm(*arguments, OPENLLM_ENDPOINT=catalog.address)


def test_listing_and_health_load_nothing(catalog):
    before = catalog.metric("openllm_model_loads_total")
    for path in ("/readyz", "/chat", "/docs.json", "/v1/models/second", "/v1/adapters"):
        catalog.http.get(path).raise_for_status()
    models = catalog.models()
    assert [*models][:5] == ["first", "gpt-4o", "second", "vectors", "judge"]
    assert [models[name]["kind"] for name in ("first", "vectors", "judge")] == ["generates", "embeds", "reranks"]
    assert (models["gpt-4o"]["alias_of"], models["first"]["max_model_len"]) == ("first", 16384)
    assert catalog.metric("openllm_model_loads_total") == before
    assert "Ignoring OPENLLM_DRAFT_MODEL" in catalog.log()


def test_a_name_loads_its_model_and_an_idle_one_makes_room(catalog, answers):
    for name, meant in [("second", "second"), ("GPT-4o:latest", "first"), ("second", "second"), (None, "first")]:
        response = complete(catalog, name)
        assert (text_of(response), response.json()["model"]) == (answers[meant], name or "first")
        assert loaded(catalog) & {"first", "second"} == {meant}
    eventually(lambda: f"id={response.headers['x-request-id']} model=first " in catalog.log())
    assert "[second] The KV cache holds" in catalog.log()
    assert catalog.metric("openllm_completion_tokens_total", model="second") >= 8
    assert catalog.metric("openllm_model_memory_bytes", model="second") == 0
    assert 0 < catalog.metric("openllm_model_memory_bytes") <= catalog.metric("openllm_memory_budget_bytes")


def test_every_dialect_asks_the_model_that_it_names(catalog):
    bodies = {
        "/v1/chat/completions": {"messages": HELLO},
        "/v1/responses": {"input": "Hello"},
        "/v1/messages": {"messages": HELLO, "max_tokens": 2},
        "/v1/messages/count_tokens": {"messages": HELLO},
        "/v1/generate": {"prompt": "Hello"},
        "/v1/helpers/messages": {"messages": HELLO},
        "/v1/metadata": {},
        "/hf/agent": {"inputs": "Hello"},
        "/tokenize": {"prompt": "Hello"},
        "/detokenize": {"tokens": [5]},
    }
    for path, body in bodies.items():
        catalog.http.post(path, json={**body, "model": "second"}).raise_for_status()
        eventually(lambda path=path: catalog.metric("openllm_requests_total", route=path, model="second"))
        assert catalog.http.post(path, json={**body, "model": "third"}).status_code == 404


def test_a_stored_response_outlasts_its_model(catalog):
    earlier = catalog.http.post("/v1/responses", json={"model": "second", "input": "Hello"}).json()
    body = {"model": "first", "input": "More", "previous_response_id": earlier["id"]}
    later = catalog.http.post("/v1/responses", json=body).raise_for_status().json()
    assert later["usage"]["input_tokens"] > earlier["usage"]["input_tokens"]


def test_encoders_are_ordinary_entries(catalog, answers):
    with HTTPClient(catalog.address, model="vectors") as client:
        assert [len(vector) for vector in client.embed(["a", "b"]).embeddings] == [64, 64]
    ranking = catalog.http.post("/v1/rerank", json={"query": "a", "documents": ["b"]}).raise_for_status().json()
    assert ranking["model"] == "judge"
    assert (
        "ask for vectors" in refusal(catalog.http.post("/v1/embeddings", json={"model": "first", "input": "a"})).message
    )
    assert "cannot generate" in refusal(complete(catalog, "vectors")).message


def test_the_clients_and_the_adapters_name_a_model(catalog, answers):
    from openllm.integrations.langchain import OpenLLM, OpenLLMEmbeddings

    assert OpenLLM(address=catalog.address, model="second", options=GREEDY).invoke("Hello") == answers["second"]
    assert len(OpenLLMEmbeddings(address=catalog.address, model="vectors").embed_query("a")) == 64
    flags = ["--model", "second", "--sampling-params", "temperature=0", "-o", "json"]
    assert json.loads(command(catalog, "query", "Hello", *flags).ok)["outputs"][0]["text"] == answers["second"]


def test_a_busy_model_finishes_before_it_leaves(catalog, answers):
    with ThreadPoolExecutor(2) as pool:
        body = ENDLESS | {"model": "first", "max_tokens": 16000, "stream": True}
        with catalog.http.stream("POST", "/v1/completions", json=body) as stream:
            lines = stream.iter_lines()
            waiter = pool.submit(complete, catalog, "second")
            eventually(lambda: catalog.models()["first"]["leaving"])
            latecomer = pool.submit(complete, catalog, "first")
            eventually(lambda: catalog.models()["first"]["requests_waiting"])
            assert '"choices"' in next(line for line in lines if line.startswith("data"))
            assert (catalog.models()["first"]["requests_running"], waiter.done()) == (1, False)
        assert (text_of(waiter.result()), text_of(latecomer.result())) == (answers["second"], answers["first"])


def test_a_request_that_hangs_up_no_longer_claims_the_room(catalog, answers):
    body = ENDLESS | {"model": "first", "max_tokens": 16000, "stream": True}
    with catalog.http.stream("POST", "/v1/completions", json=body):
        with send(catalog, "/v1/completions", {"model": "second", "prompt": "Hello"}):
            eventually(lambda: catalog.models()["first"]["leaving"])
        eventually(lambda: not catalog.models()["second"]["requests_waiting"])
        assert text_of(complete(catalog, "first")) == answers["first"]
        assert (catalog.models()["second"]["state"], catalog.metric("openllm_requests_awaiting_model")) == ("stored", 0)


def test_a_model_that_cannot_load_fails_only_its_own_requests(catalog, answers):
    assert text_of(complete(catalog, "first")) == answers["first"]
    assert "the budget is 0.41 GiB" in refusal(complete(catalog, "huge"), 507).message
    assert "nowhere" in refusal(complete(catalog, "missing"), 500).message
    assert "first" in loaded(catalog)
    listing = command(catalog, "ps", "--all").ok
    assert "huge is unusable. It needs 1024" in listing and "missing is unusable." in listing
    assert "first is unusable" not in listing
    start = time.monotonic()
    for _ in range(2):
        error = refusal(complete(catalog, "damaged"), 500)
        assert (error.code, "model.safetensors" in error.message) == ("model_load_failed", True)
    num_tries = catalog.metric("openllm_model_load_failures_total", model="damaged")
    assert 1 <= num_tries <= 1 + (time.monotonic() - start) // RETRY_SECONDS
    assert text_of(complete(catalog, "first")) == answers["first"]


def test_a_request_reaches_nothing_that_is_not_offered(catalog, folder, hub):
    hub.requests.clear()
    for name in (str(folder / "b"), "org/tiny", "./b", "smollm"):
        assert refusal(complete(catalog, name), 404).code == "model_not_found"
    assert hub.requests == []
    assert "smollm" not in catalog.metrics_text()


def test_ps_stop_and_the_keep_alive(catalog):
    def mapped():
        return [each.path for each in catalog.workers()[0].memory_maps() if re.search(r"/fused-.*\.packed", each.path)]

    catalog.http.post("/v1/models/load", json={"model": "gpt-4o", "keep_alive": -1}).raise_for_status()
    (row,) = [line.split() for line in command(catalog, "ps").ok.splitlines() if line.startswith("first")]
    assert (row[:3], row[-2:], len(mapped())) == (["first", "generates", "loaded"], ["no", "limit"], 1)
    assert command(catalog, "stop", "gpt-4o").ok == "Stopped first.\n"
    assert ("first" in loaded(catalog), mapped()) == (False, [])
    assert "is not served here" in command(catalog, "stop", "third").error
    catalog.http.post("/v1/models/load", json={"model": "first", "keep_alive": "100ms"}).raise_for_status()
    eventually(lambda: "Unloaded first, since its keep-alive ended." in catalog.log())
    assert (
        refusal(catalog.http.post("/v1/models/load", json={"model": "first", "keep_alive": []})).param == "keep_alive"
    )


def test_pulling_and_deleting(catalog, folder, hub, variables, answers):
    def post(action, model):
        return catalog.http.post(f"/v1/models/{action}", json={"model": model})

    for name in (str(folder / "b"), "ollama:tiny", "llama", "../b", "http://127.0.0.1/b", "a/b\0"):
        assert "not a Hugging Face id" in refusal(post("pull", name)).message
    assert "There is no model org/none" in command(catalog, "pull", "org/none").error
    size = (folder / "b/model.safetensors").stat().st_size
    assert events(post("pull", "hf.co/org/tiny:latest"))[-1] == {
        "file": "model.safetensors",
        "completed": size,
        "total": size,
    }
    hub.requests.clear()
    assert text_of(complete(catalog, "org/tiny")).startswith(answers["second"])
    assert hub.requests == []
    assert "take it out there first" in refusal(post("delete", "first")).message
    assert post("delete", "org/tiny").json()["deleted"]
    assert (refusal(complete(catalog, "org/tiny"), 404).code, list(folder.glob("home/models/*/*/*.safetensors"))) == (
        "model_not_found",
        [],
    )
    assert openllm("pull", "org/tiny", **variables).ok.startswith("Pulled org/tiny")
    assert catalog.models()["org/tiny"]["state"] == "stored"


def test_a_model_whose_engine_has_died_is_loaded_again(catalog, answers):
    fatal = {"model": "faulty", "prompt": [40002] * 3}
    assert refusal(catalog.http.post("/v1/completions", json=fatal), 503).code == "not_ready"
    assert "[faulty] The engine has stopped." in catalog.log()
    catalog.http.get("/readyz").raise_for_status()
    body = {"model": "faulty", "prompt": "Hello", "max_tokens": 6, **GREEDY}
    assert text_of(catalog.http.post("/v1/completions", json=body)) == answers["first"]


def test_start_lists_its_model_and_keeps_it(server):
    assert json.loads(command(server, "ps", "-o", "json").ok)[0]["id"] == SMOLLM
    body = {"model": f"{SMOLLM}:latest", "keep_alive": 0}
    assert server.http.post("/v1/models/load", json=body).json()["expires_at"] is None
    assert "openllm serve" in refusal(server.http.post("/v1/models/unload", json=body)).message
    for action in ("pull", "delete"):
        assert refusal(server.http.post(f"/v1/models/{action}", json=body), 403).code == "pull_not_allowed"
