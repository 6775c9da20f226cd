import pytest

from tests.full.contract import Contract
from tests.full.ggml.conftest import smollm_gguf  # noqa: F401


@pytest.fixture(scope="module")
def model_id(smollm_gguf):  # noqa: F811
    return str(smollm_gguf)


class TestContract(Contract):
    backend = "pt"
