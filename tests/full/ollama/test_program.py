"""The `ollama` program."""

import json
import re

import pexpect

from tests.support.server import PATIENCE

QUESTION = "What is the capital of France?"


def test_run_answers_and_times_itself(server, run):
    result = run(server, "run", "chat", "--verbose", QUESTION)
    assert "Paris" in result.stdout
    assert re.search(r"^eval rate: +[\d.]+ tokens/s", result.stderr, re.MULTILINE)


def test_list_ps_and_show(server, run):
    run(server, "run", "chat")
    assert re.search(r"^chat:latest +[0-9a-f]{12} +2\d\d MB", run(server, "list").stdout, re.MULTILINE)
    assert re.search(r"^chat:latest .* 100% CPU +\d+ ", run(server, "ps").stdout, re.MULTILINE)
    shown = " ".join(run(server, "show", "chat").stdout.split())
    for fact in ("architecture llama", "parameters 134.5M", "embedding length 576", "completion", "num_predict 40"):
        assert fact in shown
    assert "model.norm.weight" in run(server, "show", "--verbose", "chat").stdout


def test_a_conversation_at_its_prompt(server, program):
    path, environment = program
    with pexpect.spawn(path, ["run", "chat"], env=environment(server), timeout=PATIENCE, encoding="utf-8") as session:
        for line, expected in [(QUESTION, "Paris"), ("/show parameters", "num_predict")]:
            session.expect("Send a message")
            session.send(f"{line}\r")
            session.expect(expected)
        session.expect("Send a message")
        session.send("/bye\r")
        session.expect(pexpect.EOF)
    assert session.exitstatus == 0


def test_refusals_are_shown_with_their_cures(started, run):
    assert "does not support thinking" in run(started, "run", "--think=true", "chat", "Hi", status=1).stderr
    assert "--allow-pull" in run(started, "run", "nothing", "Hi", status=1).stderr
    assert "openllm serve" in run(started, "stop", "chat", status=1).stderr


def test_an_embedder_runs_and_stops(served, run):
    assert len(json.loads(run(served, "run", "minilm", "A cat sleeps.").stdout)) == 384
    assert "minilm" in run(served, "ps").stdout
    run(served, "stop", "minilm")
    assert "minilm" not in run(served, "ps").stdout
