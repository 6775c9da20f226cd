import os
import subprocess
import sys

import pytest

from tests.full.quantized import make_checkpoints
from tests.support.models import SMOLLM, checkpoint

_TOOL_SETTINGS = {
    "HF_HUB_OFFLINE": "1",
    "GPTQMODEL_CPU_WORKERS": "2",  # On two cores its default is too few for itself.
    "TORCHDYNAMO_DISABLE": "1",  # Compiling would take longer than the one pass that each model makes.
}


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """The folder with GPTQModel's checkpoints, and beside each its tokens and logits."""
    folder = tmp_path_factory.mktemp("quantized")
    command = [sys.executable, "-P", make_checkpoints.__file__, checkpoint(SMOLLM), folder, *make_checkpoints.RECIPES]
    result = subprocess.run(command, cwd=folder, env=os.environ | _TOOL_SETTINGS, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return folder
