"""A model over two worker processes, and with speculation. Each start of vLLM is slow, so a test checks much."""

import asyncio
from contextlib import closing

import psutil
import pytest

from openllm.backends import load_backend
from openllm_core.backend import ModelFiles, ModelSpec
from openllm_core.engine_config import EngineConfig
from openllm_core.exceptions import GenerationError
from tests.full.vllm.processes import family_below, listening_addresses, wait_until_gone
from tests.support.backends import complete, open_backend, request
from tests.support.exactness import reference_logits, reference_model

PROMPT = [11, 12, 13, 14, 15] * 4


def assert_greedy(tiny, backend):
    (output,) = complete(backend, PROMPT, max_new_tokens=24)
    logits = reference_logits(reference_model(tiny), PROMPT + output, len(PROMPT))
    assert output == logits[-25:-1].argmax(axis=1).tolist()


def two_workers():
    family = family_below(psutil.Process())
    assert sum("Worker" in " ".join(process.cmdline()) for process in family) == 2
    assert listening_addresses(family) <= {"127.0.0.1"}
    return family


def test_tensor_parallel_with_a_draft_model(tiny, tmp_path):
    settings = {"tensor_parallel_size": 2, "kv_cache_size": "8MiB", "max_num_seqs": 4}
    with closing(open_backend(tiny, tmp_path, name="vllm", draft=tiny, **settings)) as backend:
        two_workers()
        assert_greedy(tiny, backend)
        stats = backend.stats()
        assert stats.num_accepted_draft_tokens == stats.num_draft_tokens > 0
        assert not {"logit_bias", "min_p"} & backend.capabilities


def test_pipeline_parallel_and_a_close_that_leaves_nothing(tiny, tmp_path, monkeypatch):
    engine = EngineConfig(pipeline_parallel_size=2, max_num_seqs=4, kv_cache_size="8MiB")
    # Stages on a CPU need compilation. This kind only traces the model, which is quick.
    monkeypatch.delenv("TORCH_COMPILE_DISABLE")
    keywords = {"compilation_config": {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager"}}
    spec = ModelSpec(files=ModelFiles(tiny, tmp_path), engine=engine, loader_kwargs=keywords)
    with closing(load_backend("vllm", spec)) as backend:
        family = two_workers()
        assert_greedy(tiny, backend)
        stream = asyncio.run(backend.submit(request(PROMPT, n=16, max_new_tokens=400)))
    wait_until_gone(family)
    assert not backend.stats().healthy

    async def read():
        return [event async for event in stream]

    with pytest.raises(GenerationError, match="closed"):
        asyncio.run(read())


def test_prompt_lookup(tiny, tmp_path):
    with closing(open_backend(tiny, tmp_path, name="vllm", prompt_lookup=True, kv_cache_size="8MiB")) as backend:
        # A penalty below 1 makes a model repeat itself, so that there is something to look up.
        fields = {"max_new_tokens": 40, "repetition_penalty": 0.05}
        with closing(open_backend(tiny, tmp_path, runner="plain")) as ours:
            assert complete(backend, PROMPT, **fields) == complete(ours, PROMPT, **fields)
        assert backend.stats().num_accepted_draft_tokens > 0
