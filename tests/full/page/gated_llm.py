import time
from pathlib import Path

import openllm


class GatedLLM(openllm.LLM):
    """It loads once the server's folder holds a file named "open"."""

    def load(self):
        while not Path("open").exists():
            time.sleep(0.05)
        return super().load()
