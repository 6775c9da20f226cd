from contextlib import closing

import pytest

from tests.support.constraints import Speller
from tests.support.models import SMOLLM, checkpoint


@pytest.fixture(scope="session")
def speller():
    with closing(Speller(checkpoint(SMOLLM) / "tokenizer.json", "<|im_end|>")) as opened:
        yield opened
