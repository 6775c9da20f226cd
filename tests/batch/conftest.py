import pytest

from openllm.cli.failures import run_reporting_failures
from openllm.cli.program import program
from tests.support.models import SMOLLM
from tests.support.program import Result
from tests.support.server import server
from tests.support.tiny import tiny_checkpoint

__all__ = ["server"]


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A random Llama with a context of 512 tokens, whose answer depends on every token of its prompt."""
    return tiny_checkpoint(tmp_path_factory.mktemp("batch"), "llama", tokenizer=SMOLLM)


@pytest.fixture
def batch(capsys, tmp_path, monkeypatch):
    """`openllm batch` within this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        status = run_reporting_failures(program, ["batch", *map(str, arguments)])
        return Result(status, *capsys.readouterr())

    return run
