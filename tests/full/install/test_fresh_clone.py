"""A new user's first minutes, with every package really installed."""

import json
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager

import pytest

from tests.support.checkout import commit_copy, run, scripts_of
from tests.support.gemma import download_gemma

pytestmark = pytest.mark.timeout(3600)


@contextmanager
def serving(*command, cwd):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen([*command, "--port", str(port)], cwd=cwd) as server:
        try:
            while not is_ready(url := f"http://127.0.0.1:{port}"):
                assert server.poll() is None, "the server ended"
                time.sleep(1)
            yield url
        finally:
            server.terminate()


def is_ready(url):
    try:
        urllib.request.urlopen(f"{url}/readyz", timeout=30).close()
    except OSError:
        return False
    return True


def assert_default_model_answers(url):
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    body = json.dumps({"model": model, "messages": messages, "temperature": 0, "max_tokens": 16}).encode()
    request = urllib.request.Request(f"{url}/v1/chat/completions", body, {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as reply:
        assert "Paris" in json.load(reply)["choices"][0]["message"]["content"]


def assert_gemma_answers(url):
    body = json.dumps({"prompt": "Monday, Tuesday, Wednesday,", "temperature": 0, "max_tokens": 8}).encode()
    with urllib.request.urlopen(f"{url}/v1/completions", body, timeout=600) as reply:
        assert json.load(reply)["choices"][0]["text"].startswith(" Thursday, Friday, Saturday")


def test_the_launcher_serves_with_no_compiler_and_then_a_plain_install_needs_no_checkout(tmp_path, monkeypatch):
    clone, gemma = commit_copy(tmp_path / "clone"), download_gemma(tmp_path / "gemma")
    monkeypatch.setenv("PATH", str(tmp_path / "no programs"))
    with serving(sys.executable, "launch.py", "start", cwd=clone) as url:
        assert_default_model_answers(url)

    # The same environment, to spare a second torch.
    (venv,) = clone.glob(".venv*")
    run(scripts_of(venv) / "python", "-m", "pip", "uninstall", "-y", "openllm", "openllm-client", "openllm-core")
    run(scripts_of(venv) / "python", "-m", "pip", "install", ".", cwd=clone)
    for package in clone.glob("openllm-*"):
        shutil.rmtree(package)
    with serving(scripts_of(venv) / "openllm", "start", cwd=tmp_path) as url:
        assert_default_model_answers(url)
    with serving(scripts_of(venv) / "openllm", "start", gemma, cwd=tmp_path) as url:
        assert_gemma_answers(url)
