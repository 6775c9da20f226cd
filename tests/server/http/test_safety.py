import codecs
import json
import pickle
import ssl

import httpx
import pytest
import trustme

from openllm.server import limits
from openllm.server.http.dialects import ROUTES
from openllm.server.process.launch import exposure_warning
from openllm.settings import ServerSettings
from tests.support.server import ServerProcess
from tests.support.wire import HELLO, KEY, connect, ollama_refusal, read_until, refusal

PUBLIC = {"/", "/chat", "/livez", "/healthz", "/health", "/v1/health", "/readyz"}
BENTOML_PATHS = ["/schema.json", "/static_content/index.css", "/assets/index.js"]
PREFLIGHT = {
    "Origin": "https://app.example.com",
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization",
}
SHORT = {"prompt": "a", "max_tokens": 1}


@pytest.fixture(scope="module")
def stranger(guarded):
    with httpx.Client(base_url=guarded.address, trust_env=False, timeout=60) as client:
        yield client


def test_with_a_key_every_route_is_closed_but_for_health(stranger):
    requests = [(method, route.path) for route in ROUTES for method in route.methods]
    requests += [("GET", path) for path in [*BENTOML_PATHS, "/nowhere", "/readyz/", "/readyz/..%2Fmetrics"]]
    for method, path in [*requests, ("OPTIONS", "/metrics")]:
        response = stranger.request(method, path, follow_redirects=True)
        if path in PUBLIC:
            assert response.status_code == 200
        elif path.startswith("/v1/messages"):
            assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
        elif path.startswith("/api/"):
            assert "key" in ollama_refusal(response, 401)
        else:
            assert refusal(response, 401).code == "invalid_api_key"
            assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {KEY}"}, 200),
        ({"Authorization": "bearer second-key"}, 200),
        ({"X-API-Key": KEY}, 200),
        ({"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"Authorization": f"Basic {KEY}"}, 401),
        ({"Authorization": "Bearer"}, 401),
        ({"Authorization": "Bearer clé".encode()}, 401),
    ],
)
def test_only_a_whole_key_opens(stranger, headers, status):
    assert stranger.get("/v1/models", headers=headers).status_code == status


def test_keys_stay_out_of_the_log_and_the_workers_arguments(guarded):
    assert guarded.http.get("/v1/models", params={"key": KEY}).status_code == 200
    (worker,) = guarded.workers()
    assert KEY not in guarded.log() + " ".join(worker.cmdline())


@pytest.mark.parametrize(
    ("host", "by_default", "with_allowed_host"),
    [
        ("localhost:3000", 200, 200),
        ("[::1]:3000", 200, 200),
        ("llm.example.com:443", 403, 200),
        ("other.example.com", 403, 403),
        ("localhost.example.com", 403, 403),
        ("127.0.0.1.example.com", 403, 403),
    ],
)
def test_the_host_is_checked(server, guarded, host, by_default, with_allowed_host):
    statuses = [each.http.get("/v1/models", headers={"Host": host}).status_code for each in (server, guarded)]
    assert statuses == [by_default, with_allowed_host]


def test_by_default_it_listens_on_loopback_and_other_pages_are_refused(server):
    assert server.address.startswith("http://127.0.0.1:")
    assert "access-control-allow-origin" not in server.http.options("/v1/completions", headers=PREFLIGHT).headers
    page = {"Origin": "https://app.example.com", "Sec-Fetch-Site": "cross-site", "Content-Type": "text/plain"}
    assert "--cors" in refusal(server.http.post("/v1/completions", json=SHORT, headers=page), 403).message
    assert server.http.post("/v1/completions", json=SHORT, headers={"Sec-Fetch-Site": "same-origin"}).is_success


@pytest.mark.parametrize(
    ("origin", "status"), [("http://app.example.com", 403), ("null", 403), ("http://0.0.0.0:3000", 200)]
)
def test_over_plain_http_a_page_is_known_by_its_origin(server, origin, status):
    headers = {"Host": "0.0.0.0:3000", "Origin": origin}
    assert server.http.post("/v1/completions", json=SHORT, headers=headers).status_code == status


def test_cors_needs_no_key_for_a_preflight_and_covers_errors(stranger):
    preflight = stranger.options("/v1/completions", headers=PREFLIGHT)
    assert (preflight.status_code, preflight.headers["access-control-allow-origin"]) == (200, "*")
    denied = stranger.post("/v1/completions", headers={"Origin": PREFLIGHT["Origin"], "Sec-Fetch-Site": "cross-site"})
    assert (denied.status_code, denied.headers["access-control-allow-origin"]) == (401, "*")


def test_a_wider_bind_without_a_key_is_warned_of():
    assert "--api-key" in exposure_warning(ServerSettings(host="0.0.0.0"))
    assert exposure_warning(ServerSettings(host="0.0.0.0", api_key=KEY)) is None
    assert exposure_warning(ServerSettings(host="::1")) is None


def test_tls(tiny, tmp_path):
    authority, trust = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trust)
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    with ServerProcess(tiny, ssl_certfile="cert.pem", ssl_keyfile="key.pem", cwd=tmp_path, verify=trust) as secure:
        assert secure.address.startswith("https://")
        assert secure.http.post("/v1/completions", json=SHORT | {"stream": True}).text.endswith("[DONE]\n\n")
        with pytest.raises(httpx.TransportError):
            httpx.get(secure.address.replace("https", "http"), trust_env=False)


def test_a_pickle_is_only_ever_bad_json(server):
    assert server.http.get("/schema.json").json()["routes"] == []
    headers = {"Content-Type": "application/vnd.bentoml+pickle"}
    for path in [route.path for route in ROUTES if "POST" in route.methods]:
        response = server.http.post(path, content=pickle.dumps(SHORT), headers=headers)
        if path.startswith("/v1/messages"):  # Anthropic's errors have no code.
            assert (response.status_code, "JSON" in response.json()["error"]["message"]) == (400, True)
        elif path.startswith("/api/"):
            assert "JSON" in ollama_refusal(response)
        else:
            assert refusal(response).code == "invalid_json"


@pytest.mark.parametrize(
    "content",
    [b"{", b'{"prompt": "a", "temperature": NaN}', b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b"[" * 10_000],
)
def test_a_body_that_is_not_json_is_refused(server, content):
    assert refusal(server.http.post("/v1/completions", content=content)).code == "invalid_json"


def test_a_body_as_an_editor_saves_it_and_curl_sends_it(server):
    content = codecs.BOM_UTF8 + json.dumps(SHORT, indent=1).replace("\n", "\r\n").encode()
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert server.http.post("/v1/completions", content=content, headers=headers).status_code == 200


def test_the_deepest_json_that_is_allowed_is_no_server_error(server):
    deep = json.loads("[" * (limits.MAX_DEPTH - 10) + "]" * (limits.MAX_DEPTH - 10))
    tools = [{"type": "function", "function": {"name": "a", "parameters": {"x": deep}}}]
    body = {"messages": [HELLO[0] | {"x": deep}], "tools": tools, "tool_choice": "required", "max_tokens": 1}
    assert server.http.post("/v1/chat/completions", json=body).status_code < 500


def test_a_huge_body_is_refused_unread(server):
    with connect(server) as connection:
        connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 200000000\r\n\r\n")
        assert read_until(connection, b"body_too_large").startswith(b"HTTP/1.1 413")


def test_endless_headers_are_refused(server):
    with connect(server) as connection:
        connection.sendall(b"GET /livez HTTP/1.1\r\nHost: localhost\r\n\r\n")
        read_until(connection, b"\r\n\r\n\n")
        connection.sendall(b"GET /livez HTTP/1.1\r\nCookie: ".ljust(limits.MAX_HEAD_BYTES + 1, b"a"))
        assert read_until(connection, b"limit").startswith(b"HTTP/1.1 400")


@pytest.mark.parametrize(("item", "status"), [([], 413), ("", 413), (0, 200)])
def test_a_body_of_countless_parts_is_refused_but_text_is_not_counted(server, item, status):
    body = SHORT | {"user": '\\"[{' * 300_000 + "\\", "extra": [item] * 300_000}
    assert server.http.post("/v1/completions", json=body).status_code == status


def test_a_huge_body_of_unstated_length_is_refused(server):
    assert refusal(server.http.post("/v1/completions", content=(b" " * 2**20 for _ in range(9))), 413)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 10**6),
        ("best_of", 10**6),
        ("logprobs", 21),
        ("prompt", "word " * 10**6),
        ("prompt", ["a"] * 257),
        ("stop", ["a"] * 65),
        ("stop", "a" * 1025),
        ("logit_bias", dict.fromkeys(range(8193), 1)),
        ("suppress_tokens", ["1," * 8192 + "1"]),
        ("bad_words_ids", [[1] * 8193]),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"enum": [*range(60_000)]}}}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_input_past_a_cap_is_refused_by_name(server, name, value):
    error = refusal(server.http.post("/v1/completions", json=SHORT | {name: value}))
    assert error.param == name
    assert len(error.message) < 300


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/helpers/messages", "/tokenize"])
def test_a_huge_conversation_is_refused_on_every_route(server, path):
    messages = [{"role": "user", "content": "word " * 10**6}]
    assert refusal(server.http.post(path, json={"messages": messages})).code == "context_length_exceeded"


def test_an_unknown_route_or_method_has_the_error_shape(server):
    for path in ("/v1/nothing", "/a%0Ab", "/v1/models%0A"):
        assert "/docs.json" in refusal(server.http.get(path), 404).message
    wrong_method = server.http.get("/v1/completions")
    assert refusal(wrong_method, 405) and wrong_method.headers["allow"] == "POST"
