"""Subclasses for --llm-class."""

import os
import time
from pathlib import Path

import attrs

import openllm


class Breakable(openllm.LLM):
    """Its engine has failed once the working folder has a file named for its process."""

    def llm_post_init(self):
        while Path("hold").exists():
            time.sleep(0.1)

    def stats(self):
        return attrs.evolve(super().stats(), healthy=not Path(f"broken-{os.getpid()}").exists())


class NeverLoads(openllm.LLM):
    def llm_post_init(self):
        print("loading for ever", flush=True)
        time.sleep(3600)
