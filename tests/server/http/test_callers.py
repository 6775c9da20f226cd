"""What one caller may learn of another, and which pages may call."""

import uuid

import httpx
import pytest

from openllm.server.config import ServiceSettings
from openllm_core.exceptions import ValidationError
from tests.support.wire import KEY

SHORT = {"prompt": "a", "max_tokens": 1}
ROUTES = {
    "/v1/completions": (lambda text: {"prompt": text}, lambda reply: reply["usage"]["prompt_tokens_details"]),
    "/v1/chat/completions": (
        lambda text: {"messages": [{"role": "user", "content": text}]},
        lambda reply: reply["usage"]["prompt_tokens_details"],
    ),
    "/v1/responses": (lambda text: {"input": text}, lambda reply: reply["usage"]["input_tokens_details"]),
    "/v1/messages": (
        lambda text: {"model": "smol", "max_tokens": 1, "messages": [{"role": "user", "content": text}]},
        lambda reply: {"cached_tokens": reply["usage"]["cache_read_input_tokens"]},
    ),
    "/v1/generate": (lambda text: {"prompt": text}, lambda reply: {"cached_tokens": reply["num_cached_tokens"]}),
}


@pytest.mark.parametrize("path", ROUTES)
def test_keys_and_salts_share_no_prefix(guarded, path):
    body, details = ROUTES[path]
    text = f"{uuid.uuid4()} is the customer's secret."

    def cached(headers, **more):
        reply = httpx.post(guarded.address + path, json=body(text) | more, headers=headers, trust_env=False, timeout=99)
        return details(reply.raise_for_status().json())["cached_tokens"]

    first, second, salt = {"Authorization": f"Bearer {KEY}"}, {"X-API-Key": "second-key"}, str(uuid.uuid4())
    cached(first)
    whole = cached({"X-API-Key": KEY})
    assert cached(second) < whole  # The template's own opening may be there from its earlier requests.
    assert [cached(first, cache_salt=salt), cached(second, cache_salt=salt)] == [0, 0]
    assert cached(first, cache_salt=salt) == whole


@pytest.mark.parametrize("salt", ["", 7])
@pytest.mark.parametrize("path", ROUTES)
def test_a_salt_that_would_hide_nothing_is_refused(guarded, path, salt):
    reply = guarded.http.post(path, json=ROUTES[path][0]("Hi") | {"cache_salt": salt})
    assert reply.status_code == 400
    assert "cache_salt" in reply.text


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1:3000", "http://127.0.0.1:3000", 200),
        ("127.0.0.1:3000", "http://127.0.0.1:4319", 403),
        ("127.0.0.1:3000", "http://127.0.0.1", 403),
        ("localhost", "http://localhost:8080", 403),
        ("LOCALHOST", "http://localhost", 200),
        ("[::1]:3000", "http://[::1]:3000", 200),
        ("[::1]", "http://[::1]:3000", 403),
    ],
)
def test_another_port_is_another_origin(server, host, origin, status):
    assert (
        server.http.post("/v1/completions", json=SHORT, headers={"Host": host, "Origin": origin}).status_code == status
    )


@pytest.mark.parametrize("value", ["", "\r", " ", "[]", '[""]', '["a", ""]'])
def test_an_empty_key_variable_is_refused(monkeypatch, value):
    monkeypatch.setenv("OPENLLM_API_KEY", value)
    with pytest.raises(ValidationError, match="is empty"):
        ServiceSettings.of()
    assert ServiceSettings.of(api_key="given").server.api_key == ("given",)


def test_the_metadata_names_the_version_and_the_runner(server):
    metadata = server.http.get("/v1/metadata").json()
    name, _, commit = metadata["tag"].partition(":")
    assert (name, len(commit)) == ("safetensors-huggingfacetb--smollm2-135m-instruct", 40)
    assert metadata["runner"] == "fused"
