"""`openllm batch`, from file to file."""

import csv
import json
from pathlib import Path

import httpx
import numpy as np
import pytest
from openai.types.chat import ChatCompletion

from openllm import LLM
from tests.support.models import MINILM, SMOLLM, checkpoint

GREEDY = ["--temperature", 0, "--max-tokens", 4]


def write_lines(name, records):
    Path(name).write_text("".join(f"{each if isinstance(each, str) else json.dumps(each)}\n" for each in records))


def read_lines(name):
    return [json.loads(line) for line in Path(name).read_bytes().splitlines()]


def read_table(name, delimiter=","):
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter=delimiter))


def request(custom_id, url="/v1/chat/completions", **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def test_each_row_gets_its_own_answer_in_order_and_bad_rows_their_error(batch, model):
    texts = [f"Number {number} " + "and so on " * (number % 7) for number in range(30)]
    texts[3], texts[9] = "word " * 600, "a;b"
    rows = [f"{number};{text};=x" for number, text in enumerate(texts)]
    Path("in.csv").write_text("\n".join(["id;Text;answer", *rows]), "utf-8-sig", newline="\r\n")
    flags = ["--prompt", "Say {text}", "--system", "Be {id}", "--max-num-seqs", 3, "--progress", *GREEDY]
    result = batch(model, "in.csv", "out.csv", *flags)
    assert (result.status, result.out) == (3, "")
    assert "30/30" in result.err
    assert "2 of 30 rows failed, and out.csv has their errors. Line 5: The model's maximum context" in result.err

    header, *answered = read_table("out.csv", ";")
    assert header == ["id", "Text", "answer", "answer_2", "finish_reason", "error"]
    assert [row[:2] for row in answered] == [[str(number), text.partition(";")[0]] for number, text in enumerate(texts)]
    assert answered[0][2] == "'=x"
    assert {row[0]: row[5][:19] for row in answered if row[5]} == {
        "3": "The model's maximum",
        "9": "Line 11 has 4 cells",
    }
    with LLM(model, temperature=0, max_new_tokens=4) as llm:
        for number, text, _, answer, finish_reason, error in answered:
            if number not in ("3", "9"):
                messages = [{"role": "system", "content": f"Be {number}"}]
                reply = llm.chat([*messages, {"role": "user", "content": f"Say {text.strip()}"}])
                assert (answer.removeprefix("'"), finish_reason, error) == (reply.text, "length", "")
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "out.csv"]


def test_a_schema_gives_columns_or_objects(batch):
    schema = {"type": "object", "properties": {"colour": {"enum": ["yellow", "red"]}, "ripe": {"type": "boolean"}}}
    wrapped = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema | {"required": ["colour", "ripe"]}}}
    Path("schema.json").write_text(json.dumps(wrapped), "utf-8-sig")
    Path("prompt.txt").write_text("What colour is a {fruit}?\n")
    write_lines("in.jsonl", [{"fruit": "banana"}, {"Fruit": "strawberry", "n": [1]}, {"nut": "pecan"}])
    flags = ["--prompt-file", "prompt.txt", "--schema", "schema.json", "--temperature", 0, "--max-tokens"]
    for output, limit in [("out.jsonl", 40), ("out.tsv", 40), ("cut.jsonl", 2)]:
        assert batch(checkpoint(SMOLLM), "in.jsonl", output, *flags, limit).status == 3

    banana, strawberry, pecan = read_lines("out.jsonl")
    assert (banana["answer"]["colour"], strawberry["answer"]["colour"], strawberry["n"]) == ("yellow", "red", [1])
    assert pecan["error"].startswith("Line 3 has no key for {fruit}")
    header, _, row, _ = read_table("out.tsv", "\t")
    assert header == ["fruit", "Fruit", "n", "nut", "colour", "ripe", "finish_reason", "error"]
    assert row == ["", "strawberry", "[1]", "", "red", json.dumps(strawberry["answer"]["ripe"]), "stop", ""]
    cut = read_lines("cut.jsonl")[0]
    assert (cut["answer"], cut["finish_reason"]) == (None, "length")
    assert "cut at the length limit" in cut["error"]


def without_what_varies(value):
    if isinstance(value, dict):
        varying = ("id", "created", "created_at", "completed_at", "cached_tokens", "cache_read_input_tokens")
        return {key: without_what_varies(each) for key, each in value.items() if key not in (*varying, "input_tokens")}
    return [without_what_varies(each) for each in value] if isinstance(value, list) else value


def test_a_body_means_what_it_means_over_http(batch, server):
    said = [{"role": "user", "content": "Name a fruit."}]
    requests = [
        request("chat", messages=said, max_tokens=5, seed=1, temperature=1, n=2, logprobs=True),
        request("text", "/v1/completions", prompt=["Once", "Twice"], max_tokens=3, temperature=0),
        request("responses", "/v1/responses", input="Hi", max_output_tokens=16, temperature=0),
        request("messages", "/v1/messages", model=SMOLLM, messages=said, max_tokens=3, temperature=0),
        request("hot", messages=said, temperature="hot"),
        request("other", model="gpt-4o", messages=said),
        request("no limit", "/v1/messages", model=SMOLLM, messages=[]),
    ]
    write_lines("in.jsonl", requests)
    assert batch(SMOLLM, "in.jsonl", "out.jsonl").status == 3
    records = read_lines("out.jsonl")
    assert [record["response"]["status_code"] for record in records] == [200, 200, 200, 200, 400, 404, 400]
    for sent, record in zip(requests, records, strict=True):
        served = httpx.post(server.address + sent["url"], json=sent["body"], timeout=None, trust_env=False)
        assert (record["custom_id"], record["error"]) == (sent["custom_id"], None)
        assert without_what_varies(record["response"]["body"]) == without_what_varies(served.json())
    assert len(ChatCompletion.model_validate(records[0]["response"]["body"]).choices) == 2


def test_lines_that_are_no_requests_keep_their_place(batch, model):
    good = request("a", "/v1/completions", model="gpt-4o", prompt="Hi", max_tokens=1)
    lines = ["{oops", good, good, good | {"custom_id": 1}, good | {"custom_id": "b", "url": ["/v1/files"]}]
    write_lines("in.jsonl", [*lines, request("c", "/v1/completions", prompt="Hi", stream=True)])
    assert batch(model, "in.jsonl", "out.jsonl", "--served-model-name", "gpt-4o").status == 3
    records = read_lines("out.jsonl")
    assert [record["custom_id"] for record in records] == [None, "a", "a", 1, "b", "c"]
    statuses = [record["response"] and record["response"]["status_code"] for record in records]
    assert statuses == [None, 200, None, None, None, 400]
    assert records[2]["error"]["message"].startswith("Line 3 has the custom_id of an earlier line")


def test_wide_requests_wait_for_room_and_one_that_can_never_fit_is_refused(batch, model):
    widths = [3, 1, 4, 4, 2, 1, 3, 9, 1, 4]
    bodies = [{"prompt": ["Hi"] * width, "max_tokens": 200 if width == 9 else 8} for width in widths]
    write_lines("in.jsonl", [request(str(n), "/v1/completions", ignore_eos=True, **b) for n, b in enumerate(bodies)])
    assert batch(model, "in.jsonl", "out.jsonl", "--max-num-seqs", 2, "--max-queue", 2).status == 3
    responses = [record["response"] for record in read_lines("out.jsonl")]
    assert [len(each["body"].get("choices", "")) or each["status_code"] for each in responses] == [
        429 if width == 9 else width for width in widths
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.csv in.csv --prompt {text}", "never overwritten"),
        ("in.csv out.csv", "need a prompt"),
        ("in.csv out.csv --prompt text", "uses no column"),
        ("in.csv out.csv --prompt {txet}", "Did you mean 'text'"),
        ("in.csv out.xlsx --prompt {text}", "does not end in .csv"),
        ("in.csv nowhere/out.csv --prompt {text}", "no folder nowhere"),
        ("in.csv out.csv --prompt {text} --schema in.csv", "is not JSON"),
        ("header.csv out.csv --prompt {text}", "has no rows"),
        ("in.jsonl out.jsonl", "give --prompt"),
        ("array.json out.jsonl --prompt {text}", "is a JSON array"),
        ("in.csv mine.csv --prompt {text}", "is in the way"),
        ("in.csv out.csv --prompt {text}", "no file or folder"),
    ],
)
def test_a_mistake_is_named_before_the_model_is_looked_for_and_leaves_nothing(batch, arguments, message):
    files = {"in.csv": "text\na\n", "header.csv": "text\n", "in.jsonl": '{"text": "a"}', "array.json": "[\n{}\n]"}
    Path("mine.csv.unfinished").mkdir()
    for name, content in (files := files | {"mine.csv.unfinished/mine.csv": "mine"}).items():
        Path(name).write_text(content)
    assert message in batch("./no-model", *arguments.split()).error
    assert {path.as_posix(): path.read_text() for path in Path().rglob("*") if path.is_file()} == files
    assert not Path("out.csv.unfinished").exists()


def test_a_schema_that_cannot_be_enforced_fails_once(batch, model):
    Path("in.csv").write_text("text\na\nb\n")
    Path("schema.json").write_text('{"type": "strang"}')
    assert "strang" in batch(model, "in.csv", "out.csv", "--prompt", "{text}", "--schema", "schema.json").error
    assert sorted(path.name for path in Path().iterdir()) == ["in.csv", "schema.json"]


def test_an_embedder_answers_what_it_can(batch):
    texts = ["a cat", "a kitten", "taxes"]
    requests = [request(text, "/v1/embeddings", input=text) for text in texts]
    write_lines("in.jsonl", [*requests, request("chat", messages=[{"role": "user", "content": "Hi"}])])
    assert batch(checkpoint(MINILM), "in.jsonl", "out.jsonl").status == 3
    *embedded, chat = (record["response"] for record in read_lines("out.jsonl"))
    cat, kitten, taxes = (np.array(response["body"]["data"][0]["embedding"]) for response in embedded)
    assert cat @ kitten > cat @ taxes + 0.3
    assert chat["status_code"] == 400
