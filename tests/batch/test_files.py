"""Reading tables and JSONL as people save them, and writing CSV that stays text."""

import csv
import io
import random

import pytest

from openllm import ValidationError
from openllm.batch import json_lines
from openllm.batch.tables import Table, csv_line
from openllm.batch.template import PromptTemplate

CLEAN = 'id,review text\n1,"Good, très"\n2,"Bad\nvery"\n'
TEXTS = ["Good, très", "Bad\nvery"]


def table_of(tmp_path, content, names=("review text",)):
    (path := tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return Table(path, names)


def texts_of(table, name="review text"):
    return [row.problem or table.text_of(row, name) for row in table.rows()]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").rstrip(),
        'id;review text\n1;Good, très\n2;"Bad\nvery"\n;\n;\n\n',
        'id\treview text\t\n1\tGood, très\t\n   \n2\t"Bad\nvery"\t\n',
        'sep=|\nid|review text\n1|Good, très\n2|"Bad\nvery"\n',
        'price, net, gross;Review\u00a0Text \n1,5; Good, tre\u0300s \n2;"Bad\nvery"\n',
        'id, "review\ntext", id,\n1, "Good, très", 1\n2, "Bad\nvery"\n',
        'review_text\nGood, très\n"Bad\nvery"\n',
    ],
)
def test_a_table_as_spreadsheets_save_it(tmp_path, content, caplog):
    assert texts_of(table_of(tmp_path, content)) == TEXTS
    assert not caplog.records


@pytest.mark.parametrize(
    "above",
    ["Export of May,\n,\n", "Review text\n\n", "By,me\nOn,Monday\n", "Review text,\nMay,\n", "Review text\nMay\n"],
)
def test_what_is_above_the_header_is_left_out_aloud(tmp_path, above, caplog):
    assert texts_of(table_of(tmp_path, above + CLEAN)) == TEXTS
    assert "is on line 3" in caplog.text


def test_a_cell_that_repeats_the_heading_is_a_row(tmp_path):
    assert texts_of(table_of(tmp_path, ",text\n0,a\n1,text\n2,b\n", ["text"]), "text") == ["a", "text", "b"]
    assert texts_of(table_of(tmp_path, "text\n\na\ntext\nb\n", ["text"]), "text") == ["a", "text", "b"]


def test_a_bad_row_spoils_only_itself(tmp_path):
    texts = texts_of(table_of(tmp_path, 'id,review text\n1,Good, really\n2,"Best" ever\n3,5" screen\n'))
    assert texts[0].startswith("Line 2 has 3 cells and the header 2")
    assert texts[1].startswith("Line 3 has a quote")
    assert texts[2:] == ['5" screen']


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("id,reviews text\n1,a\n", "no column for {review text}. Did you mean 'reviews text'"),
        ("review text,id,review text\na,1,b\n", "Columns 1 and 3 .* rename one"),
        ('id,review text\n1,"Good\n2,Bad\n', "row at line 2 .* not closed"),
        ('id,review text\n1,"Good\n2,"Bad"\n3,Fine\n', "row at line 2 .* not closed"),
        (CLEAN.encode("cp1252"), "CSV UTF-8"),
        (CLEAN.encode("utf-16"), "CSV UTF-8"),
    ],
)
def test_a_table_that_cannot_be_read_says_why(tmp_path, content, message):
    with pytest.raises(ValidationError, match=message):
        texts_of(table_of(tmp_path, content))


def test_random_tables_are_read_as_they_were_written(tmp_path):
    for seed in range(300):
        rng = random.Random(seed)

        def cell(rng=rng):
            return "x" + "".join(rng.choices('ab ,;\t|"\n{é\u2028', k=rng.randrange(6))) + "x"

        headings = [cell() for _ in range(rng.randrange(4))]
        headings.insert(place := rng.randint(0, len(headings)), "text")
        rows = [[cell() for _ in headings] for _ in range(rng.randint(1, 5))]
        options = {"delimiter": rng.choice(",;\t|"), "quoting": rng.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
        csv.writer(text := io.StringIO(), lineterminator=rng.choice(["\n", "\r\n"]), **options).writerows(
            [headings, *rows]
        )
        table = table_of(tmp_path, text.getvalue(), ["text"])
        assert [list(row.data.values()) for row in table.rows()] == rows, seed
        assert texts_of(table, "text") == [row[place] for row in rows], seed


def test_what_is_written_is_no_formula():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\r\n=1", "\x00=1", "\uff1d1", "- a list"]
    plain = ["-1.5", "+3", "-1,5", "-2e3", "a=1", "x;=1", "", 'say "hi"']
    line = csv_line([*formulas, *plain], ",")
    assert next(csv.reader([line])) == [*(f"'{cell}" for cell in formulas), *plain]
    assert '"x;=1"' in line


def test_a_bad_line_of_jsonl_spoils_only_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_BODY_BYTES", 40)
    lines = [b'\xef\xbb\xbf{"a": 1}', b"  ", b'{"a": "\xff"}', b"[1]", b"x" * 200, b'{"a": "\xe2\x80\xa8"}', b'{"a": ']
    (path := tmp_path / "in.jsonl").write_bytes(b"\r\n".join(lines))
    rows = list(json_lines.read_json_lines(path))
    assert [(row.line, row.data) for row in rows if not row.problem] == [(1, {"a": 1}), (6, {"a": "\u2028"})]
    problems = [row.problem[:18] for row in rows if row.problem]
    assert problems == ["Line 3 is not UTF-", "Line 4 is not a JS", "Line 5 has over 0 ", "Line 7 ends before"]
    assert json_lines.json_line({"a": "é\u2028"}) == '{"a": "é\\u2028"}\n'


def test_a_template_fills_names_and_leaves_json_alone():
    template = PromptTemplate('{a} {{ b c }} \\{a} {} {"x": {"y": "{a}"}}')
    assert template.names == ["a", "b c", "a"]
    assert template.fill({"a": "{b c}\\1", "b c": "B"}.get) == '{b c}\\1 B {a} {} {"x": {"y": "{b c}\\1"}}'
