"""Subclasses for --llm-class."""

import time

import openllm


class NeverLoads(openllm.LLM):
    def llm_post_init(self):
        print("loading for ever", flush=True)
        time.sleep(3600)
