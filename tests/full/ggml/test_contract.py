import pytest

from tests.full.contract import Contract


@pytest.fixture(scope="module")
def model_id(smollm_gguf):
    return str(smollm_gguf)


class TestContract(Contract):
    backend = "ggml"
