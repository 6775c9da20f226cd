import contextlib

import pytest

from tests.support.backends import open_backend
from tests.support.models import FLAN_T5, SMOLLM, checkpoint


@pytest.fixture(scope="session")
def smollm(tmp_path_factory):
    backend = open_backend(checkpoint(SMOLLM), tmp_path_factory.mktemp("smollm"), kv_cache_dtype="float32")
    with contextlib.closing(backend):
        yield backend


@pytest.fixture(scope="session")
def flan(tmp_path_factory):
    with contextlib.closing(open_backend(checkpoint(FLAN_T5), tmp_path_factory.mktemp("flan"))) as backend:
        yield backend
