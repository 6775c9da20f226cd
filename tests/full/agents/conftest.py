"""A server whose model follows a script, and the agents' real programs."""

import json
import os
import re
import socketserver
import threading
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.full.agents import programs
from tests.support.checkout import ROOT
from tests.support.families import QWEN3_5
from tests.support.llama_cpp_source import chat_templates
from tests.support.server import ServerProcess, eventually
from tests.support.tiny import chatting_checkpoint

TEMPLATE = "Qwen3.5-4B"
"""Any of Qwen's whose calls are XML. The model thinks if the template opens a thought."""


class Turn(NamedTuple):
    is_step: bool
    prompt: list[int]
    reply: list[int]
    num_cached: int


class Stage:
    """One server, and the script that its model follows."""

    def __init__(self, server, folder):
        self.server, self._folder = server, folder

    def direct(self, tasks, silent_seconds=0):
        script = {"tasks": tasks, "silent_until": time.time() + silent_seconds}
        (self._folder / "script.json").write_text(json.dumps(script))

    def failures(self):
        """The log's lines for requests that were refused or given up."""
        return re.findall(r"^.* [A-Z]+ /\S* (?!200)\d{3} .*$", self.server.log(), re.MULTILINE)

    def turns(self):
        """What the model has read and written, with what the log says was cached of each."""
        turns = [json.loads(line) for line in (self._folder / "turns.jsonl").read_text().splitlines()]

        def counts():
            found = re.findall(r" prompt_tokens=(\d+) cached_tokens=(\d+)", self.server.log())
            return len(found) >= len(turns) and [(int(length), int(cached)) for length, cached in found]

        logged = eventually(counts)
        places = ([length for length, _ in logged].index(len(turn["prompt"])) for turn in turns)
        return [Turn(**turn, num_cached=logged.pop(place)[1]) for turn, place in zip(turns, places, strict=True)]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A hybrid, since its cache is the harder to hit."""
    return chatting_checkpoint(tmp_path_factory.mktemp("model"), chat_templates()[TEMPLATE], "qwen3_5_text", **QWEN3_5)


@pytest.fixture
def stage(model, tmp_path):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with ServerProcess(
        model,
        llm_class="tests.full.agents.steered_llm:SteeredLLM",
        served_model_name=["lab/steered-1.5", "gpt-5.5"],
        api_key=[programs.KEY],
        cwd=tmp_path,
        env={"PYTHONPATH": paths},
    ) as server:
        yield Stage(server, tmp_path)


@pytest.fixture
def trap():
    """The agents' proxy for every host but ours. It passes nothing on, and fails the test if it is asked to."""
    asked = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            asked.append(self.rfile.readline(200))

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()
    assert asked == []


@pytest.fixture(scope="session")
def commands():
    return programs.install()


@pytest.fixture
def connected(stage, commands, trap, tmp_path):
    """Makes an agent that `openllm connect` has pointed at the stage."""

    def connect(kind):
        program = kind(Path(tmp_path, kind.__name__), commands, trap)
        program.connect(stage.server.address)
        return program

    return connect
