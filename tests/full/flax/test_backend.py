import pytest

import openllm
from openllm_core.exceptions import UnsupportedError
from tests.full.contract import Contract
from tests.support.keras_suite import KerasSuite
from tests.support.models import SMOLLM


@pytest.fixture(scope="module")
def model_id():
    return SMOLLM


class TestContract(Contract):
    backend = "flax"


class TestKeras(KerasSuite):
    backend = "flax"
    auto_class = openllm.AutoFlaxLLM

    def test_float16_is_refused_on_a_cpu(self, llama):
        with pytest.raises(UnsupportedError, match="--dtype bfloat16"):
            self.harness(llama, dtype="float16", device="cpu")
