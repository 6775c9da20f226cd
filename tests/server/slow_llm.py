"""A subclass whose engine pauses before each token, on a server that soon counts as idle."""

import time

import openllm
from openllm.engine.sampling.continuation import Continuation
from openllm.server.http import watch


class SlowLLM(openllm.LLM):
    def llm_post_init(self):
        watch.KEEP_ALIVE_SECONDS = watch.IDLE_EVENT_SECONDS = 0.04
        adjusted = Continuation.adjusted

        def slowly(continuation, logits):
            time.sleep(0.3)
            return adjusted(continuation, logits)

        Continuation.adjusted = slowly
