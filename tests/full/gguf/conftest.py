import pytest

from tests.support.llama_cpp_source import unpack_llama_cpp


@pytest.fixture(scope="session")
def llama_cpp_source(tmp_path_factory):
    return unpack_llama_cpp(tmp_path_factory.mktemp("source"))
