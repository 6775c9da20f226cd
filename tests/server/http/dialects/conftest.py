import pytest

from tests.support.puppet import save_puppet
from tests.support.server import ServerProcess, server  # noqa: F401
from tests.support.wire import KEY


@pytest.fixture(scope="session")
def puppet(tmp_path_factory):
    """The model of tests/support/puppet.py, behind a key and with a default of 9 tokens and a default stop."""
    folder = save_puppet(tmp_path_factory.mktemp("puppet"))
    defaults = {"max_new_tokens": 9, "stop": ["!?Sure"]}
    with ServerProcess(folder, served_model_name=["puppet"], api_key=[KEY], **defaults) as process:
        yield process
