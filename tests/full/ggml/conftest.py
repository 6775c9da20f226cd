import pytest

from tests.support.gguf_files import write_gguf
from tests.support.models import SMOLLM, checkpoint


@pytest.fixture(scope="session")
def smollm_gguf(tmp_path_factory):
    """Written from the checkpoint that the other backends read, so that they share one reference."""
    file = write_gguf(checkpoint(SMOLLM), tmp_path_factory.mktemp("gguf") / "SmolLM2-F16.gguf", dtype="float16")
    yield file
    file.unlink()
