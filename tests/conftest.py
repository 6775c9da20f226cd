"""Keep every test, and every process that it starts, away from the user's stores and settings."""

import os
import shutil
import signal
import tempfile

import pytest


def pytest_configure(config):
    # Not a fixture: BentoML reads its home when it is first imported, which may be during collection.
    home = tempfile.mkdtemp(prefix="openllm-tests-")
    environment = pytest.MonkeyPatch()
    for name in [name for name in os.environ if name.startswith(("OPENLLM", "BENTOML"))]:
        environment.delenv(name)
    environment.setenv("BENTOML_HOME", home)
    environment.setenv("OLLAMA_MODELS", f"{home}/ollama")
    environment.setenv("BENTOML_DO_NOT_TRACK", "true")
    environment.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    # A shell's background job ignores SIGINT, and would pass that on to the programs whose Ctrl-C is tested.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.add_cleanup(environment.undo)
    config.add_cleanup(lambda: shutil.rmtree(home, ignore_errors=True))
