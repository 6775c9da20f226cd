"""PyPI's openllm-client 0.4.44, unchanged, against our server."""

import json
import os
import subprocess
import venv
from pathlib import Path

import pytest

from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT
from tests.support.server import ServerProcess

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old-client")
    venv.create(folder, with_pip=True)
    python = [folder / "bin" / "python", "-I"]
    subprocess.run([*python, "-m", "pip", "install", "--quiet", "--requirement", HERE / "requirements.txt"], check=True)
    environment = os.environ | {"OPENLLM_DO_NOT_TRACK": "true"}
    with ServerProcess(SMOLLM) as server:
        command = [*python, HERE / "calls.py", server.address, STORY_PROMPT]
        results = json.loads(subprocess.check_output(command, env=environment))
    assert results["version"] == "0.4.44"
    return results


def test_it_knows_the_server(results):
    assert (results["health"], results["model_id"]) == (True, SMOLLM)
    assert results["messages"].endswith(f"{STORY_PROMPT}<|im_end|>\n<|im_start|>assistant\n")


def test_it_generates(results):
    assert results["generate"] == results["async_generate"] == STORY_GREEDY


@pytest.mark.parametrize(
    ("call", "text"), [("stream", STORY_GREEDY), ("async_stream", STORY_GREEDY), ("stopped", ", I was a ")]
)
def test_it_streams(results, call, text):
    assert "".join(results[call]) == text and len(results[call]) > 1
