import pytest

from tests.full.contract import Contract
from tests.support.models import SMOLLM


@pytest.fixture(scope="module")
def model_id():
    return SMOLLM


class TestContract(Contract):
    backend = "ctranslate"
