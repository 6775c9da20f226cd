"""When BentoML cannot make the image or push, the Bento stays and one line says why."""

import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.program import openllm
from tests.support.store import model_files, write_files

TAG = "model-service:v1"
ENGINES = {
    "missing": None,
    "stopped": b"#!/bin/sh\nexit 1",
    "failing": b'#!/bin/sh\n[ "$1" = version ] && echo 28.0.0',
}


@pytest.fixture
def fail(tmp_path, monkeypatch):
    monkeypatch.setenv("BENTOML_HOME", str(tmp_path / "home"))
    for name in [name for name in os.environ if name.startswith("BENTO_CLOUD")]:
        monkeypatch.delenv(name)

    def fail(flag, **variables):
        folder = write_files(tmp_path / "model", model_files())
        result = openllm("build", folder, "--bento-version", "v1", flag, **variables)
        assert (result.status, result.out, "Traceback" in result.err) == (1, "", False), result.err
        assert (tmp_path / "home/bentos/model-service/v1/bento.yaml").is_file()
        return result.err.splitlines()[-1]

    return fail


@pytest.mark.parametrize("engine", ENGINES)
def test_containerize(fail, tmp_path, engine):
    if script := ENGINES[engine]:
        (write_files(tmp_path, {"docker": script}) / "docker").chmod(0o755)
    error = fail("--containerize", PATH=str(tmp_path))
    assert error.startswith(f"Error: Built {TAG}, but not its image: ")
    assert error.endswith(f"`bentoml containerize {TAG}`.")


def test_push_without_a_login(fail):
    assert "bentoml cloud login" in fail("--push")


def test_push_goes_to_the_endpoint_with_its_token(fail):
    requests = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append((self.path, list(self.headers.values())))
            self.send_error(403)

    with HTTPServer(("127.0.0.1", 0), Refusing) as cloud:
        threading.Thread(target=cloud.serve_forever).start()
        try:
            endpoint = f"http://127.0.0.1:{cloud.server_port}"
            error = fail("--push", BENTO_CLOUD_API_ENDPOINT=endpoint, BENTO_CLOUD_API_KEY="token", NO_PROXY="127.0.0.1")
        finally:
            cloud.shutdown()
    assert error.startswith(f"Error: Built {TAG}, but did not push it: ")
    assert any(path.startswith("/api/") and "token" in values for path, values in requests), requests
