"""What the `faulty` server runs: a subclass with hooks, whose model fails when it reads certain tokens."""

import transformers

import openllm
from openllm.server.http import watch

FAILING_TOKEN = 40001
FATAL_TOKEN = 40002


class Panic(BaseException):
    """Like a panic in a Rust library, which no `except Exception` catches."""


class FaultyLLM(openllm.LLM):
    def llm_post_init(self):
        watch.KEEP_ALIVE_SECONDS = 0.2
        watch.STALL_SECONDS = 1.0

    def load_model(self, **options):
        model = transformers.AutoModelForCausalLM.from_pretrained(self.model_id, **options)
        model.get_input_embeddings().register_forward_pre_hook(_fail_on_cue)
        return model

    def sanitize_parameters(self, prompt, **options):
        if prompt == "crash":
            raise RuntimeError("a secret of the server's")
        return prompt.replace("$NAME", "Ada"), options, {}


def _fail_on_cue(module, arguments):
    if arguments[0].flatten().tolist()[-3:] == [FAILING_TOKEN] * 3:
        raise RuntimeError("the step failed")
    if arguments[0].flatten().tolist()[-3:] == [FATAL_TOKEN] * 3:
        raise Panic
