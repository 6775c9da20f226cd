"""The soak of `openllm serve`: 32 clients, and four models of which two fit."""

import subprocess
import sys


def test_no_request_is_lost_or_mixed_up_and_the_budget_holds():
    subprocess.run([sys.executable, "-m", "tools.soak.swapping", "--quantize", "int8"], check=True)
