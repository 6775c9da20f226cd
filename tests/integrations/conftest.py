import pytest

from openllm import LLM
from tests.support.frameworks import no_tracing  # noqa: F401
from tests.support.models import SMOLLM
from tests.support.server import server  # noqa: F401


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOLLM) as llm:
        yield llm


@pytest.fixture(params=["in process", "remote"])
def place(request, llm):
    """An adapter's keywords for where SmolLM is."""
    return {"llm": llm} if request.param == "in process" else {"address": request.getfixturevalue("server").address}
