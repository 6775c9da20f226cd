"""Helpers for tests of `LLM`."""

import subprocess
import sys
import textwrap
import time


def forcing(*token_ids):
    """Settings under which any model writes these tokens in this order, if they are not in its prompt."""
    bias = {token_id: 100 - 20 * rank for rank, token_id in enumerate(token_ids)}
    return {"logit_bias": bias, "no_repeat_ngram_size": 1, "temperature": 0, "max_new_tokens": len(token_ids)}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)


def is_idle(llm):
    stats = llm.stats()
    return stats.num_running == stats.num_waiting == stats.num_used_blocks == 0


def run_python(source, *arguments):
    """Run a script in a fresh interpreter, which must end well and silently. Return what it printed."""
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(source), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
