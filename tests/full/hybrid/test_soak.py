"""The soak on a hybrid whose state is small beside its pages, so that growing replies force preemptions."""

import subprocess
import sys

from tests.support.families import QWEN3_5
from tests.support.llama_cpp_source import chat_templates
from tests.support.tiny import chatting_checkpoint


def test_a_hybrid_stays_right_through_kills_and_preemptions(tmp_path):
    model = chatting_checkpoint(tmp_path, chat_templates()["Qwen3-Coder"], "qwen3_5_text", **QWEN3_5)
    flags = "--kv-cache-size 1MiB --disk-cache-size 4MiB --clients 32 --seconds 300"
    subprocess.run([sys.executable, "-m", "tools.soak", "--model", model, *flags.split()], check=True)
