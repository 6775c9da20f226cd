"""The servers that these tests share. Each has several settings, since starting one is the slow part."""

from pathlib import Path

import openai
import pytest

from tests.support.models import SMOLLM, checkpoint
from tests.support.server import PATIENCE, ServerProcess, server  # noqa: F401
from tests.support.sight import seer, sign, smolvlm  # noqa: F401
from tests.support.tiny import tiny_adapter, tiny_checkpoint
from tests.support.wire import KEY


@pytest.fixture(scope="session")
def client(server):  # noqa: F811
    with openai.OpenAI(base_url=f"{server.address}/v1", api_key="none", max_retries=0, timeout=PATIENCE) as client:
        yield client


@pytest.fixture(scope="package")
def guarded(tmp_path_factory):
    """SmolLM behind keys, with two adapters, a default of 5 tokens, and room for 2 running and 2 waiting."""
    folder = tmp_path_factory.mktemp("adapters")
    adapters = [
        f"{tiny_adapter(folder / name, checkpoint(SMOLLM), seed=seed, target_modules=['q_proj', 'v_proj'])}:{name}"
        for seed, name in enumerate(["pirate", "poet"])
    ]
    with ServerProcess(
        SMOLLM,
        api_key=[KEY, "second-key"],
        cors=True,
        allowed_host=["LLM.example.com"],
        served_model_name=["smol"],
        adapter_map=adapters,
        max_new_tokens=5,
        max_num_seqs=2,
        max_queue=2,
        prompt_lookup=False,
    ) as process:
        yield process


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A random model, for tests of the process that need no sense from it."""
    folder = tmp_path_factory.mktemp("models") / "My Model"
    return str(tiny_checkpoint(folder, "llama", tokenizer=SMOLLM, max_position_embeddings=32768))


@pytest.fixture(scope="package")
def faulty(tiny):
    """The subclass in faulty_llm.py, with room for one running request."""
    with ServerProcess(tiny, llm_class="faulty_llm:FaultyLLM", cwd=Path(__file__).parent, max_num_seqs=1) as process:
        yield process
