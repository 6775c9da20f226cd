"""Whoever needs no model pays for none of the heavy libraries."""

import sys

import pytest

from tests.support.checkout import run

HEAVY = {"bentoml", "numba", "numpy", "torch", "transformers"}


def loaded_by(*args):
    """The top-level packages that a fresh interpreter imports, by its own account."""
    lines = run(sys.executable, "-X", "importtime", *args).stderr.splitlines()
    return {line.rpartition("|")[2].strip().split(".")[0] for line in lines if line.startswith("import time:")}


@pytest.mark.parametrize("module", ["openllm_core", "openllm_client", "openllm", "openllm.engine.scheduler"])
def test_import_is_light(module):
    loaded = loaded_by("-c", f"from {module} import *")
    assert module.split(".")[0] in loaded
    assert not loaded & HEAVY


@pytest.mark.parametrize("args", [["--help"], ["start", "--help"]], ids=" ".join)
def test_help_is_light(args):
    loaded = loaded_by("-m", "openllm", *args)
    assert "openllm" in loaded
    assert not loaded & HEAVY
