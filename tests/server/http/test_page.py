"""The chat page's routes and files. tests/full/page works the page itself, in a browser."""

import hashlib
import re
from pathlib import Path

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.testclient import TestClient

import openllm
from openllm.server.http.app import create_app
from openllm.settings import ServerSettings
from tests.support.wire import KEY, refusal

FOLDER = Path(openllm.__file__).parent / "server" / "http" / "chat_page"
REFERENCE = re.compile(r'(?:^import (?:.* from )?|^ *<(?:link|script|img) [^>]*(?:src|href)=)"([^"]+)"', re.MULTILINE)
MEDIA_TYPES = {"": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
VENDORED = [
    # lib/marked.esm.js in npm's marked 18.4.2
    ("marked.esm.js", "MIT", "04084ba8bdd3c68a4aa98b15159f931efa5177cfc2347e9924eda880c174fe8f"),
    # es/highlight.min.js in npm's @highlightjs/cdn-assets 11.13.0
    ("highlight.min.js", "BSD 3-Clause", "a1806228df2f7af236ad7ef99afddcbd020a496103a62022edf16dc92308d995"),
    # nacl-fast.min.js in npm's tweetnacl 1.0.3
    ("nacl-fast.min.js", "public domain", "3ec535c004aeeb225785d8e93fb33bf99f52e399bd7dfc01969b5629baea5131"),
]


@pytest.fixture(scope="module")
def stranger(guarded):
    with httpx.Client(base_url=guarded.address, trust_env=False, timeout=60) as client:
        yield client


def load_page(client, path):
    """Every response that a browser would fetch, by its path."""
    responses, pending = {}, [client.get(path, headers={"Accept": "text/html"}, follow_redirects=True)]
    while pending:
        response = pending.pop().raise_for_status()
        if responses.setdefault(response.url.path, response) is response:
            assert not any(name.startswith("/") or ":" in name for name in REFERENCE.findall(response.text))
            pending += [client.get(response.url.join(name)) for name in REFERENCE.findall(response.text)]
    return responses


def test_the_root_leads_to_the_page_and_all_its_files_without_a_key(stranger):
    responses = load_page(stranger, "/")
    files = {path.relative_to(FOLDER).as_posix() for path in FOLDER.rglob("*.*") if path.suffix != ".LICENSE"}
    assert responses.keys() == {"/chat", *(f"/chat/{name}" for name in files - {"index.html"})}
    for path, response in responses.items():
        assert response.headers["content-type"].startswith(MEDIA_TYPES[Path(path).suffix])
        assert response.headers["x-content-type-options"] == "nosniff"


def test_the_policy_allows_nothing_inline_and_no_other_host(stranger):
    policy = dict(part.split(" ", 1) for part in stranger.get("/chat").headers["content-security-policy"].split("; "))
    assert policy.pop("require-trusted-types-for") == "'script'"
    assert policy["default-src"] == policy["frame-ancestors"] == policy["base-uri"] == "'none'"
    assert policy.pop("img-src") == "'self' blob:"
    assert set(policy.values()) == {"'none'", "'self'"}


@pytest.mark.parametrize("name", ["nothing.js", "vendor", "main.js/", "..%2Fgate.py", "..%2Fmetrics", "%00"])
def test_nothing_else_under_the_page_is_open_or_served(stranger, guarded, name):
    assert refusal(stranger.get(f"/chat/{name}"), 401).code == "invalid_api_key"
    assert refusal(guarded.http.get(f"/chat/{name}"), 404).code == "unknown_route"


@pytest.mark.parametrize("prefix", ["/team/llm", "/chat"])
def test_mounted_under_a_prefix_the_page_is_open_and_the_rest_closed(tiny, prefix):
    with openllm.LLM(tiny) as llm:
        app = Starlette(routes=[Mount(prefix, create_app(llm, ServerSettings(api_key=KEY)))])
        with TestClient(app, base_url="http://localhost") as client:
            for entrance in ("/", "/chat/"):
                assert {f"{prefix}/chat", f"{prefix}/chat/main.js"} < load_page(client, prefix + entrance).keys()
            assert client.get(f"{prefix}/v1/models").status_code == 401


def test_the_banner_names_the_page(guarded):
    assert f"{guarded.address}/chat\n" in guarded.log()


def test_no_module_of_ours_parses_html():
    sinks = re.compile(r"(inner|outer|Adjacent|set)HTML|DOMParser|document\.write|ContextualFragment|srcdoc")
    assert {bool(sinks.search(path.read_text(encoding="utf-8"))) for path in FOLDER.glob("*.js")} == {False}


@pytest.mark.parametrize(("name", "licence", "sha256"), VENDORED)
def test_a_library_is_as_its_makers_released_it(name, licence, sha256):
    source = (FOLDER / "vendor" / name).read_bytes().replace(b"\r\n", b"\n")
    assert hashlib.sha256(source).hexdigest() == sha256
    assert licence in (FOLDER / "vendor" / f"{name.split('.')[0]}.LICENSE").read_text(encoding="utf-8")
