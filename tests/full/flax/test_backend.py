import pytest

import openllm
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
