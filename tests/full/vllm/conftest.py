import pytest

from tests.support.models import SMOLLM
from tests.support.tiny import tiny_checkpoint

VARIABLES = {
    # They make a start take seconds and not minutes: no compiling, one process less, and a small cache.
    "TORCH_COMPILE_DISABLE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_WAIT_POLICY": "PASSIVE",
}


@pytest.fixture(scope="session", autouse=True)
def variables(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**VARIABLES, "VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("vllm"))}.items():
            patch.setenv(name, value)
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # Each of its processes imports thousands of files.
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """vLLM's attention on a CPU takes no head of fewer than 32 numbers."""
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"), "llama", tokenizer=SMOLLM, head_dim=32)
