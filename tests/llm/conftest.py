import pytest

from openllm import LLM
from tests.support.models import SMOLLM, checkpoint
from tests.support.tiny import tiny_checkpoint


@pytest.fixture(scope="session")
def smollm():
    with LLM(checkpoint(SMOLLM), temperature=0) as llm:
        yield llm


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A random Llama with SmolLM's tokenizer and a context of 512 tokens. It is quick, and says nothing of sense."""
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), "llama", tokenizer=SMOLLM)


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    with LLM(tiny_folder, temperature=0, max_num_seqs=4, max_queue=4) as llm:
        yield llm
