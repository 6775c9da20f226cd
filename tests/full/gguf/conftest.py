import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.llama_cpp_source import unpack_llama_cpp


@pytest.fixture(scope="session")
def llama_cpp_source(tmp_path_factory):
    return unpack_llama_cpp(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def converter(llama_cpp_source):
    command = [sys.executable, Path(__file__).with_name("convert.py"), llama_cpp_source]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:

        def convert(folder, file, kind, **options):
            print(json.dumps([str(folder), str(file), kind, options]), file=process.stdin, flush=True)
            assert (failure := json.loads(process.stdout.readline())) is None, failure

        yield convert
