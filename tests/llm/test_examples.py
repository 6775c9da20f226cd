import os
import re
import socket
import subprocess
import sys

import httpx

from tests.support.checkout import ROOT
from tests.support.library import run_python, wait_until
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint

EXAMPLES = ROOT / "examples"


def run_example(name):
    return run_python((EXAMPLES / name).read_text(), checkpoint(SMOLLM)).splitlines()


def test_chat():
    answer, story, *_ = run_example("chat.py")
    assert "Paris" in answer
    assert story == STORY_PROMPT + STORY_GREEDY


def test_structured_output():
    review, call = run_example("structured_output.py")
    assert re.fullmatch(r"Review\(sentiment='(positive|negative)', stars=[1-5]\)", review)
    assert re.fullmatch(r"weather \{'city': '(Oslo|Paris)'\}", call)


def test_a_runner_inside_a_users_own_service():
    with socket.create_server(("127.0.0.1", 0)) as placeholder:
        port = placeholder.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "bentoml",
        "serve",
        "own_service:Storyteller",
        "--host=127.0.0.1",
        f"--port={port}",
    ]
    environment = {**os.environ, "STORY_MODEL": str(checkpoint(SMOLLM))}
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False)

    def is_ready():
        assert server.poll() is None
        try:
            return client.get("/readyz").is_success
        except httpx.TransportError:
            return False

    with client, subprocess.Popen(command, cwd=EXAMPLES, env=environment) as server:
        try:
            wait_until(is_ready)
            for route in ("/tell", "/stream"):
                assert client.post(route, json={"opening": STORY_PROMPT, "length": 12}).text == STORY_GREEDY
        finally:
            server.terminate()
