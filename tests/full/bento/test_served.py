"""The imported Bento under `bentoml serve`, with the hub out of reach."""

import json
import pickle
import socket

import psutil
import pytest

from openllm.server.http.dialects import ROUTES
from openllm.server.limits import MAX_HEAD_BYTES
from tests.full.bento.serving import complete, serving
from tests.support.checkout import FOLDERS, run
from tests.support.models import MINILM, SMOLLM, STORY_GREEDY, STORY_PROMPT

KEY = "key-of-the-place"


@pytest.fixture(scope="module")
def server(shipped, elsewhere):
    variables = elsewhere.variables | {"OPENLLM_API_KEY": KEY}
    with serving([elsewhere.scripts / "bentoml", "serve", shipped.tag], variables, KEY) as server:
        yield server


def test_the_environment_has_our_wheels_and_no_cuda(elsewhere):
    report = json.loads(run(elsewhere.scripts / "python", "-m", "pip", "inspect").stdout)
    installed = {each["metadata"]["name"]: each for each in report["installed"]}
    for package in FOLDERS:
        assert installed[package.replace("_", "-")]["direct_url"]["url"].startswith(elsewhere.bento.as_uri())
    assert installed["torch"]["metadata"]["version"].endswith("+cpu")
    assert "start" in run(elsewhere.scripts / "openllm", "--help").stdout
    run(elsewhere.scripts / "python", "-m", "pip", "check")


def test_the_reference_text_under_the_built_defaults(server):
    assert complete(server.http, STORY_PROMPT) == STORY_GREEDY


def test_the_adapter(server, shipped):
    assert complete(server.http, STORY_PROMPT, model="pirate") == shipped.adapted_story


def test_the_settings_and_the_models_own_name(server):
    models = server.http.get("/v1/models").json()["data"]
    assert [(each["id"], each["max_model_len"]) for each in models] == [(n, 2048) for n in ("teller", SMOLLM, "pirate")]
    metadata = server.http.get("/v1/metadata").json()
    assert (metadata["model_name"], metadata["backend"], metadata["timeout"]) == ("smollm", "pt", 777)


def test_the_template_the_class_and_the_embedder(server, elsewhere):
    chat = server.http.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Once"}]}).json()
    assert chat["choices"][0]["message"]["content"].strip() == STORY_GREEDY
    assert complete(server.http, "STORY") == STORY_GREEDY
    embedded = server.http.post("/v1/embeddings", json={"model": MINILM, "input": "Hello"}).json()
    assert len(embedded["data"][0]["embedding"]) == 384
    assert not (elsewhere.root / "hf/hub").exists()


def test_no_probe_is_answered_before_the_model_has_loaded(server):
    assert server.first_probe.status_code == 200


def test_it_listens_on_loopback_and_checks_the_host(server):
    sockets = psutil.Process(server.process.pid).net_connections("tcp")
    assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert server.http.get("/v1/models", headers={"Host": "other.example"}).status_code == 403


def test_every_route_needs_the_key(server):
    ours = [(route.methods[0], route.path) for route in ROUTES if not route.public]
    bentomls = [("GET", path) for path in ("/schema.json", "/docs.json", "/static_content/x", "/assets/x")]
    assert {server.stranger.request(method, path).status_code for method, path in ours + bentomls} == {401}
    assert [server.stranger.get(path).status_code for path in ("/livez", "/healthz", "/readyz")] == [200] * 3


def test_nothing_is_unpickled(server):
    body, headers = pickle.dumps({"prompt": STORY_PROMPT}), {"Content-Type": "application/vnd.bentoml+pickle"}
    assert server.http.post("/v1/generate", content=body, headers=headers).status_code == 400
    assert server.http.get("/schema.json").json()["routes"] == []


def test_the_caps_hold(server):
    assert server.http.post("/v1/completions", content=b" " * (9 << 20)).status_code == 413
    assert server.http.post("/v1/completions", json={"prompt": "a", "n": 1_000_000}).status_code == 400
    with socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60) as connection:
        connection.sendall(b"GET /livez HTTP/1.1\r\nX: ".ljust(MAX_HEAD_BYTES + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"
