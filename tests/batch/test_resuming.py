"""A batch that is stopped, and what is kept of it."""

import contextlib
import json
import random
import shutil
import sqlite3
import subprocess
import tracemalloc
from pathlib import Path

import pytest

from openllm import OpenLLMException
from openllm.batch.job import Outcome, Row
from openllm.batch.progress import open_progress
from openllm.batch.questions import Questions
from openllm.engine.engine import Engine
from tests.support.program import COMMAND
from tests.support.server import eventually

NUM_ROWS = 150
PARTIAL = Path("out.jsonl.unfinished/out.jsonl")
SAMPLED = ["--prompt", "Say {text}", "--temperature", "1", "--max-tokens", "4", "--max-num-seqs", "2"]
"""With no seed, so that a row that ran twice would show."""


@pytest.fixture
def table(batch):
    Path("in.csv").write_text("text\n" + "".join(f"row {number}\n" for number in range(NUM_ROWS)))


def assert_whole(kept):
    written = Path("out.jsonl").read_bytes()
    records = [json.loads(line) for line in written.splitlines()]
    assert [(each["text"], each["error"]) for each in records] == [(f"row {n}", None) for n in range(NUM_ROWS)]
    assert kept
    assert written.startswith(kept)
    assert not PARTIAL.parent.exists()


def test_it_goes_on_after_a_kill_in_the_middle_of_a_line(batch, model, table):
    arguments = [str(model), "in.csv", "out.jsonl", *SAMPLED]
    with subprocess.Popen([*COMMAND, "batch", *arguments]) as process:
        try:
            eventually(lambda: process.poll() is not None or (PARTIAL.exists() and PARTIAL.stat().st_size), 600)
        finally:
            process.kill()
    kept = PARTIAL.read_bytes()
    PARTIAL.write_bytes(kept + b'{"text": "ro')
    assert not Path("out.jsonl").exists()
    assert batch(*arguments, "--max-num-seqs", 16).ok == ""
    assert_whole(kept)


def test_a_dead_engine_fails_no_row_and_nothing_else_is_mixed_in(batch, model, table, monkeypatch, tmp_path):
    own, step = shutil.copytree(model, tmp_path / "model"), Engine.step

    def failing_step(engine, **options):
        if PARTIAL.exists() and PARTIAL.stat().st_size:
            raise RuntimeError("worn out")
        return step(engine, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "step", failing_step)
        assert batch(own, "in.csv", "out.jsonl", *SAMPLED).status == 1
    kept, original = PARTIAL.read_bytes(), (own / "config.json").read_text()

    def refusal(*flags, source="in.csv"):
        return batch(own, source, "out.jsonl", *SAMPLED, *flags).error

    Path("other.csv").write_text(Path("in.csv").read_text().replace("row 149", "row 150"))
    Path("schema.json").write_text("{}")
    assert "the input has changed" in refusal(source="other.csv")
    assert "the prompt has changed" in refusal("--system", "Be brief.")
    assert "the schema has changed" in refusal("--schema", "schema.json")
    assert "a generation setting has changed" in refusal("--top-k", 3)
    assert "quantize has changed" in refusal("--quantize", "int8")
    (own / "config.json").write_text(json.dumps(json.loads(original) | {"rms_norm_eps": 0.1}))
    assert "the model has changed" in refusal()
    (own / "config.json").write_text(original)

    shutil.copytree(PARTIAL.parent, "new.jsonl.unfinished")
    assert batch(own, "other.csv", "new.jsonl", *SAMPLED, "--restart", "--max-num-seqs", 64).ok == ""
    assert not Path("new.jsonl").read_bytes().startswith(kept)

    Path("in.csv").write_text(Path("in.csv").read_text(), "utf-8-sig", newline="\r\n")  # Saved again, with no change.
    assert batch(own, "in.csv", "out.jsonl", *SAMPLED, "--max-num-seqs", 64).ok == ""
    assert_whole(kept)


def rows(count):
    return (Row(number + 1, {"n": number}) for number in range(count))


def test_any_order_of_outcomes_and_any_stops_give_the_same_file(tmp_path):
    for seed in range(10):
        rng, output, answered = random.Random(seed), tmp_path / f"{seed}.jsonl", []
        while not output.exists():
            with contextlib.suppress(KeyboardInterrupt), open_progress(output) as progress:
                progress.take_rows(rows(20))
                with progress.writing("head\n"):
                    pending = list(progress.pending())
                    for number, row in rng.sample(pending, len(pending)):
                        progress.record(number, Outcome(f"{row.data['n']}\n"))
                        answered.append(number)
                        if rng.random() < 0.2:
                            raise KeyboardInterrupt
        assert output.read_text().split() == ["head", *map(str, range(20))]
        assert sorted(answered) == list(range(20))


def test_a_second_run_another_format_and_a_file_that_appears_are_refused(tmp_path):
    output = tmp_path / "out.csv"
    with open_progress(output) as progress:
        progress.take_rows(rows(1))
        with pytest.raises(OpenLLMException, match="Another `openllm batch`"), open_progress(output, restart=True):
            pass
        with pytest.raises(OpenLLMException, match="never overwritten"), progress.writing(""):
            progress.record(0, Outcome("ours"))
            output.write_text("mine")
    assert (output.read_text(), progress.partial_output.read_text()) == ("mine", "ours")

    output.unlink()
    with contextlib.closing(sqlite3.connect(file := progress.partial_output.with_name("progress.sqlite"))) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(OpenLLMException, match="has format 2"), open_progress(output, restart=True):
        pass
    file.write_text("damaged" * 100)
    with pytest.raises(OpenLLMException, match="delete its folder"), open_progress(output):
        pass
    assert progress.partial_output.read_text() == "ours"


def test_memory_holds_neither_the_rows_nor_what_waits_behind_a_slow_one(tmp_path):
    source, output = tmp_path / "in.csv", tmp_path / "out.csv"
    source.write_text("text\n" + ("x" * 5000 + "\n") * 1000)
    tracemalloc.start()
    try:
        with open_progress(output) as progress:
            progress.take_rows(Questions(source, output, "{text}", None, None).rows())
            with progress.writing(""):
                pending = progress.pending()
                first, _ = next(pending)
                for number, row in pending:
                    progress.record(number, Outcome(row.data["text"]))
                progress.record(first, Outcome("first"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < output.stat().st_size / 3
