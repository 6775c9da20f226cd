"""Real server processes for tests. Import the fixture `server` into a conftest.py to share one over the session."""

import atexit
import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.models import RERANKER, SMOLLM

PATIENCE = 600
"""Seconds. The first start on a machine compiles the kernels."""

_START = """
import json, sys
import openllm
from openllm_core.exceptions import OpenLLMException
try:
    getattr(openllm, sys.argv[1])(**json.loads(sys.argv[2]))
except OpenLLMException as error:
    sys.exit(str(error))
"""


def eventually(condition, seconds=PATIENCE / 4):
    """Wait until `condition()` gives something true, and return that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


class ServerProcess:
    """`start` in a process of its own, on a free port of loopback. As a context manager, it leaves no process."""

    function = "start"

    def __init__(self, model_id, *, env=None, cwd=None, verify=True, **settings):
        self._cleanup = contextlib.ExitStack()
        self._log_path = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory())) / "log"
        keys = settings.get("api_key", ())
        self._options = {"headers": {"Authorization": f"Bearer {keys[0]}"} if keys else {}, "verify": verify}
        arguments = json.dumps({**({"model_id": model_id} if model_id else {}), "port": 0, **settings}, default=str)
        with self._log_path.open("w") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, self.function, arguments],
                stdout=log,
                stderr=log,
                env={**os.environ, **(env or {})},
                cwd=cwd,
            )

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.close()

    def close(self):
        if self.process.poll() is None:
            family = self.workers()
            self.process.kill()
            psutil.wait_procs(family, timeout=5)
        self.process.wait()
        self._cleanup.close()

    def log(self):
        """All that it has printed."""
        return self._log_path.read_text()

    def workers(self):
        return psutil.Process(self.process.pid).children()

    @functools.cached_property
    def address(self):
        """Its URL. Reading this waits until it is ready."""

        def announced():
            assert self.process.poll() is None, self.log()
            return re.search(r"^Serving .* at (\S+)$", self.log(), re.MULTILINE)

        return eventually(announced, PATIENCE)[1]

    @functools.cached_property
    def http(self):
        """An httpx client that carries its first key."""
        client = httpx.Client(base_url=self.address, timeout=PATIENCE, trust_env=False, **self._options)
        return self._cleanup.enter_context(client)

    def metrics_text(self):
        return self.http.get("/metrics").raise_for_status().text

    def metric(self, name, **labels):
        """The sum of the samples that have this name and these labels."""
        families = text_string_to_metric_families(self.metrics_text())
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


class CatalogProcess(ServerProcess):
    """The same for `serve`. It sees the store of the tests, unless `env` gives it a BENTOML_HOME."""

    function = "serve"

    def __init__(self, **settings):
        super().__init__(None, **settings)

    def models(self):
        """The items of /v1/models, by id."""
        return {model["id"]: model for model in self.http.get("/v1/models").raise_for_status().json()["data"]}


@functools.cache
def _shared_server():
    # A fixture that two conftest files import is two fixtures, so the process is kept here.
    process = ServerProcess(SMOLLM, rerank_model=RERANKER)
    atexit.register(process.close)
    return process


@pytest.fixture(scope="session")
def server():
    """SmolLM with default settings and a reranker, ready at `.address`. Leave it running and idle."""
    process = _shared_server()
    assert process.address
    return process
