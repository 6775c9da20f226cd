"""examples/rag.py, on the smallest model. tests/full/integrations runs it with its own defaults."""

import re
import runpy
import sys

import llama_index.core
import pytest

from tests.support.checkout import ROOT
from tests.support.frameworks import NOTES, NOTES_QUESTION, write_notes
from tests.support.models import SMOLLM


@pytest.fixture
def run_example(monkeypatch):
    monkeypatch.setattr(llama_index.core, "global_tokenizer", None)
    for fetcher in ("tiktoken.encoding_for_model", "llama_index.core.utils.GlobalsHelper.wait_for_nltk_check"):
        monkeypatch.setattr(fetcher, lambda *_: pytest.fail("The example asked for tiktoken's or NLTK's data."))

    def run(folder):
        monkeypatch.setattr(sys, "argv", ["rag.py", str(folder), NOTES_QUESTION, "--model", SMOLLM])
        return runpy.run_path(str(ROOT / "examples" / "rag.py"))

    return run


def test_it_answers_from_the_right_file(run_example, tmp_path, capsys):
    folder = write_notes(tmp_path, newline="\r\n", encoding="utf-8-sig")
    example = run_example(folder)
    answer, _, report = capsys.readouterr().out.partition("Sources: ")
    assert "pier 9" in answer.lower()
    assert re.fullmatch(r"ferry.txt, .*\nDrafted tokens: \d+, accepted: \d+\n", report)
    assert {document.text for document in example["read_documents"](folder)} == {*NOTES.values()}


def test_a_folder_that_cannot_be_used(run_example, tmp_path):
    with pytest.raises(SystemExit, match=r"no \.txt or \.md file"):
        run_example(tmp_path)
    with pytest.raises(SystemExit, match=r"ferry\.txt as UTF-8"):
        run_example(write_notes(tmp_path, encoding="utf-16"))
