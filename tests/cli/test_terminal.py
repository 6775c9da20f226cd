"""How a model's text is laid out for a person."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openllm.cli.tables import readable_size
from openllm.cli.terminal import TextWriter
from openllm.cli.wrapping import WordWrapper


def wrap(pieces, num_columns):
    wrapper = WordWrapper(num_columns)
    return "".join(map(wrapper.feed, pieces)) + wrapper.flush()


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.text("abé", min_size=1, max_size=9), min_size=1), st.integers(10, 30))
def test_lines_fit_and_only_spaces_change_however_the_text_is_cut(words, num_columns):
    text = " ".join(words)
    wrapped = wrap([text], num_columns)
    assert wrap(list(text), num_columns) == wrapped
    assert wrapped.replace("\n", " ") == text
    assert max(map(len, wrapped.split("\n"))) < num_columns


def test_fenced_code_is_not_wrapped():
    code = "```py\n    x = [1, 2, 3, 4, 5]\n```\n"
    assert wrap([code, "one two three"], 10) == code + "one two\nthree"


def test_text_without_spaces_is_not_held_back():
    assert WordWrapper(80).feed("a 你好") == "a 你好"


@pytest.mark.parametrize(("is_terminal", "expected"), [(True, "Let me see\nFour\n"), (False, "Four\n")])
def test_thinking_has_its_own_line_on_a_terminal_and_none_in_a_pipe(capsys, monkeypatch, is_terminal, expected):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    monkeypatch.setenv("NO_COLOR", "1")
    monkeypatch.setenv("COLUMNS", "80")
    writer = TextWriter()
    writer.write_thought("Let me see")
    writer.write("Four")
    writer.end_line()
    assert capsys.readouterr().out == expected


def test_sizes():
    sizes = [0, 999, 1000, 999_600, 272_400_000, 3_420_000_000, 2 * 10**12]
    assert list(map(readable_size, sizes)) == ["0 B", "999 B", "1 kB", "1 MB", "272 MB", "3.42 GB", "2 TB"]
