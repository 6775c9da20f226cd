import pytest

from tests.support.models import SMOLLM
from tests.support.tiny import tiny_checkpoint

VARIABLES = {
    # They make a start take seconds and not minutes: no compiling, and one process less.
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # On a busy machine, threads that wait for each other at every layer are many times slower than one.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


@pytest.fixture(scope="session", autouse=True)
def variables():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Each of its processes imports thousands of files.
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """vLLM's attention on a CPU takes no head of fewer than 32 numbers."""
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), "llama", tokenizer=SMOLLM, head_dim=32)
