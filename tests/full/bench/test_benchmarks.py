"""Every benchmark that needs no peer runs, at its smallest size. The speeds are not judged."""

import math
import sys

import pytest

from tests.support.checkout import ROOT, run
from tests.support.models import MINILM, SMOLLM
from tools.bench import report
from tools.bench.__main__ import BENCHMARKS
from tools.bench.options import SEEING

WITH_PEERS = {"race", "image", "openvino", "ggml", "ctranslate", "vllm", "keras"}
SMALLEST = ["--rounds=1", "--max-requests=2", "--max-tokens=4", "--windows=1", "--modes=default", f"--model={SMOLLM}"]


@pytest.mark.parametrize("name", [name for name in BENCHMARKS if name not in WITH_PEERS])
def test_it_prints_and_saves_its_rows(name, tmp_path):
    command = [sys.executable, "-m", "tools.bench", name, *SMALLEST, "--text=LICENSE", f"--out={tmp_path}"]
    command += [f"--model={MINILM}"] if name == "embeddings" else []
    command += [f"--model={SEEING}", "--image-size=512x64"] if name == "image_gap" else []
    printed = run(*command, cwd=ROOT).stdout
    (saved,) = tmp_path.glob("*.json")
    rows = report.read(saved)
    assert rows
    assert all(row.name in printed and math.isfinite(row.value) for row in rows)
