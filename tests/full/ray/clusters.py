"""Servers with replicas, and a Ray cluster for them to join."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.support.models import SMOLLM, checkpoint
from tests.support.server import PATIENCE, ServerProcess, eventually
from tests.support.wire import ENDLESS

HOOKS = Path(__file__).parent / "hooks"
PATH = "/v1/completions"
SHORT = {"prompt": "a", "max_tokens": 3, "ignore_eos": True}
STREAM = ENDLESS | {"stream": True}

_CLUSTER = """
import json, os, pathlib, sys
from openllm.server.ray.cluster import start_cluster
start_cluster(pathlib.Path(sys.argv[1]), num_cpus=2)
import ray
print(json.dumps([ray.get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN"]]), file=sys.stdout, flush=True)
for _ in sys.stdin:
    names = [actor["name"] for actor in ray.util.list_named_actors(all_namespaces=True)]
    print(json.dumps([names, ray.available_resources().get("CPU", 0)]), flush=True)
"""


def watched(folder):
    """The variables with which every Python process is kept from calling out."""
    return {"PYTHONPATH": str(HOOKS), "CALLS_OUT_FILE": str(folder / "calls"), "HF_HUB_OFFLINE": "1"}


def calls_out(folder, processes):
    """What was stopped, once it is sure that each of these Python processes was watched."""
    lines = (folder / "calls").read_text().splitlines()
    pythons = [process for process in processes if "python" in Path(process.exe()).name]
    assert pythons
    assert {f"watching {process.pid}" for process in pythons} <= set(lines)
    return [line for line in lines if not line.startswith("watching")]


def descendants(process):
    return [child for child in psutil.Process(process.pid).children(recursive=True) if is_alive(child)]


def replicas_under(process):
    def is_replica(child):
        with contextlib.suppress(psutil.Error):
            return "ServeReplica" in " ".join(child.cmdline())

    return list(filter(is_replica, descendants(process)))


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def wait_for_end(processes):
    eventually(lambda: not any(map(is_alive, processes)))


class Replicated(ServerProcess):
    """SmolLM, one sequence at a time in each replica, so that the number running counts the busy replicas."""

    def __init__(self, folder, model_id=None, *, env=None, **settings):
        settings = {"max_num_seqs": 1, "prompt_lookup": False, **settings}
        super().__init__(model_id or checkpoint(SMOLLM), env=watched(folder) | (env or {}), **settings)


class Cluster:
    """Somebody else's, with two CPUs and a token."""

    def __init__(self, folder):
        self.folder = folder
        self._files = tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True)
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _CLUSTER, self._files.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            env=os.environ | watched(folder) | {"RAY_LOG_TO_DRIVER": "0"},
        )

    def wait_until_up(self):
        line = self.process.stdout.readline()
        assert line, "Ray did not start"
        self.address, self.token = json.loads(line)

    def close(self):
        family = descendants(self.process)
        self.process.communicate(timeout=PATIENCE)
        wait_for_end(family)
        self._files.cleanup()

    def serve(self, *, env=None, **settings):
        token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}
        return Replicated(self.folder, ray_address=self.address, env=token | (env or {}), **settings)

    def is_as_found(self):
        """Whether it still answers, with no named actor, no replica, and all its CPUs free."""
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline()) == [[], 2] and not replicas_under(self.process)
