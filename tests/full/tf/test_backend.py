import pytest

import openllm
from tests.full.contract import Contract
from tests.support.keras_suite import KerasSuite
from tests.support.models import SMOLLM


@pytest.fixture(scope="module")
def model_id():
    return SMOLLM


class TestContract(Contract):
    backend = "tf"


class TestKeras(KerasSuite):
    backend = "tf"
    auto_class = openllm.AutoTFLLM

    def test_float16_is_honoured(self, llama):
        self.check_dtype(llama, "float16", 0.004)
