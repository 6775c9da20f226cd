"""An `LLM` among several callers: salts that keep their prefixes apart, and forked children."""

import subprocess
import sys

import pytest

import openllm
from openllm.llm.request import cache_scope, salted
from tests.support.models import MINILM, SMOLLM
from tests.support.tiny import tiny_checkpoint

PROMPT = "one two three four five six seven eight nine ten " * 4

FORKING = """
import os, sys
import openllm

def attempt(call):
    try:
        call()
        print("answered", flush=True)
    except openllm.OpenLLMException as error:
        print("refused" if "forked" in str(error) else error, flush=True)

llm = openllm.LLM(sys.argv[1], threads=1, embedding_model=sys.argv[2])
calls = [lambda: llm.chat("Hi", max_new_tokens=1), lambda: llm.generate_batch(["Hi"], max_new_tokens=1)]
calls += [lambda: llm.embeddings("Hi")]
for call in calls:
    call()
if not os.fork():
    calls.append(lambda: openllm.LLM(sys.argv[1], threads=2).chat("Hi " * 999, max_new_tokens=1))
    for call in calls:
        attempt(call)
    llm.close()
    sys.exit()
assert os.wait()[1] == 0
attempt(calls[0])
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), "llama", tokenizer=SMOLLM, max_position_embeddings=2048)


def test_only_requests_with_one_salt_share_a_prefix(folder):
    with openllm.LLM(folder, threads=1) as llm:
        salts = ["a", "b", None, "a", "b", None]
        cached = [llm.generate(PROMPT, max_new_tokens=1, cache_salt=salt).num_cached_tokens for salt in salts]
    assert cached == [0, 0, 0, 32, 32, 32]


def test_a_hook_that_passes_no_keyword_on_keeps_its_callers_apart(folder):
    class Forgetful(openllm.LLM):
        def generate(self, prompt, **kwargs):
            return super().generate(prompt, max_new_tokens=1)

    def cached(caller, salt=None):
        with cache_scope(salted(caller)):
            return llm.chat(PROMPT, cache_salt=salt).usage.cached_tokens > 0

    with Forgetful(folder, threads=1) as llm:
        assert [cached("a"), cached("b"), cached("a", "salt"), cached("a")] == [False, False, False, True]


def test_a_forked_child_is_told_at_once_and_can_load_its_own(folder):
    result = subprocess.run(
        [sys.executable, "-c", FORKING, folder, MINILM], capture_output=True, text=True, timeout=300
    )
    assert result.stdout.split() == ["refused"] * 3 + ["answered"] * 2, result.stderr


LOADING_AFTER_A_FORK = """
import os, signal, sys, torch
import openllm

def use_openmp():
    torch.set_num_threads(2)
    assert torch.ones(2**20).sum() == 2**20

class Loading(openllm.LLM):
    def load_model(self, **options):
        use_openmp()
        return super().load_model(**options)

def answer():
    with Loading(sys.argv[1], threads=2) as llm:
        llm.generate("Hi", max_new_tokens=1)

answer()
if not os.fork():
    signal.alarm(60)
    answer()
    os._exit(0)
assert os.wait()[1] == 0
"""


def test_a_forked_child_loads_a_torch_model_though_its_parents_pool_is_gone(folder):
    subprocess.run([sys.executable, "-c", LOADING_AFTER_A_FORK, folder], check=True)
