"""Compiled kernels are used again, unless anything about their files is wrong."""

import os
import runpy
import subprocess
import sys

import numba
import numpy as np
import pytest

SOURCE = """
from openllm.kernels.jit import entry_point

@entry_point
def double(x):
    return 2 * x
"""

DAMAGES = {
    "truncated": lambda content: content[: len(content) // 2],
    "empty": lambda content: b"",
    "zeroed": lambda content: bytes(len(content)),
    "extended": lambda content: content + b"\0",
    "first bit": lambda content: flipped(content, 0),
    "a bit of the machine code": lambda content: flipped(content, 400),
    "last bit": lambda content: flipped(content, len(content) - 1),
}


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "doubling.py").write_text(SOURCE)
    return tmp_path / "doubling.py"


def is_compiled(source, argument=21):
    """Whether a new start had to compile the kernel, which gives the right answer either way."""
    double = runpy.run_path(str(source))["double"]
    assert double(argument) == 2 * argument
    return bool(double.stats.cache_misses)


def cache_files(source):
    return sorted(path for path in source.with_name("cache").rglob("*") if path.is_file())


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_made_again(source, damage, caplog):
    assert [is_compiled(source), is_compiled(source)] == [True, False]
    (file,) = cache_files(source)
    file.write_bytes(DAMAGES[damage](file.read_bytes()))
    assert [is_compiled(source), is_compiled(source)] == [True, False]
    assert caplog.text.count(f"{file} is damaged") == 1


def test_one_kernel_does_not_pass_for_another(source):
    assert [is_compiled(source, 3), is_compiled(source, 0.25)] == [True, True]
    first, second = cache_files(source)
    contents = first.read_bytes(), second.read_bytes()
    first.write_bytes(contents[1])
    second.write_bytes(contents[0])
    assert [is_compiled(source, 3), is_compiled(source, 0.25)] == [True, True]


def test_an_edit_is_noticed(source):
    assert is_compiled(source)
    source.write_text(SOURCE.replace("2 * x", "3 * x"))
    assert runpy.run_path(str(source))["double"](5) == 15


def test_a_file_that_can_be_neither_read_nor_replaced_costs_only_time(source):
    assert is_compiled(source)
    (file,) = cache_files(source)
    file.unlink()
    file.mkdir()
    assert [is_compiled(source), is_compiled(source)] == [True, True]
    assert cache_files(source) == []


def test_kernels_run_where_no_folder_can_be_written(source, monkeypatch, caplog):
    # Permissions would not stop root, so a file lies where each folder would be.
    for name in ("cache", "__pycache__", "home"):
        source.with_name(name).touch()
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(source.with_name("home")))
    assert [is_compiled(source), is_compiled(source)] == [True, True]
    assert caplog.text.count("NUMBA_CACHE_DIR") == 1


def test_a_real_kernel_is_shared_between_processes_but_not_between_processors(tmp_path):
    program = (
        "import numpy as np; from openllm.kernels import select;"
        "print(select.log_sum_exp(np.zeros(40)), len(select._log_sum_exp.stats.cache_misses))"
    )

    def compilations(**settings):
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)} | settings
        result, count = subprocess.check_output([sys.executable, "-c", program], env=environment).split()
        assert float(result) == pytest.approx(np.log(40))
        return int(count)

    assert [compilations(), compilations(NUMBA_CPU_NAME="generic"), compilations()] == [1, 1, 0]
