"""The first seeds of each fuzz target. `python -m tools.fuzz` runs them for ten minutes each."""

import subprocess
import sys

import pytest

from tests.support.checkout import ROOT
from tools.fuzz import TARGETS

NUM_INPUTS = 40


def test_all_that_we_parse_has_a_target():
    assert sorted(TARGETS) == ["checkpoints", "gguf_files", "grammars", "regexes", "schemas", "templates"]


@pytest.mark.parametrize("target", TARGETS)
def test_no_input_ends_the_process_or_gives_a_wrong_result(target):
    command = [sys.executable, "-m", "tools.fuzz", target, "--count", str(NUM_INPUTS)]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.stdout == f"{target}: {NUM_INPUTS} inputs, 0 findings\n", result.stderr
