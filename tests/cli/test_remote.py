"""`start`, and `query` and `embed` against a server."""

import json
import os
import subprocess

import pytest

from openllm_client import HTTPClient
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint
from tests.support.program import COMMAND, on_terminal, openllm, plain, until_exit
from tests.support.scripted_server import DONE, closed_port, event, generation, reply, scripted, stall, stream

GREEDY = ["--sampling-params", "temperature=0", "--sampling-params", "max-tokens=12"]


def test_start_serves_with_its_flags_until_ctrl_c():
    flags = ["--port", 0, "--api-key", "sesame", "--temperature", 0, "--max-new-tokens", 5]
    with on_terminal("start", checkpoint(SMOLLM), *flags) as terminal:
        terminal.expect(r"Serving .* at (http\S+)\s")
        address = terminal.match[1]
        assert "key" in openllm("query", STORY_PROMPT, "--endpoint", address).error
        assert openllm("query", STORY_PROMPT, "--endpoint", address, "--api-key", "sesame").ok == ", I was a young\n"
        terminal.sendintr()
        status, output = until_exit(terminal)
    assert status == 0
    assert "Traceback" not in output


def test_start_names_a_port_that_is_taken():
    with scripted() as other:
        port = other.address.rpartition(":")[2]
        assert port in openllm("start", "--port", port).error


@pytest.mark.parametrize(
    ("flags", "ending"), [([], "\n"), (["--no-stream"], "\n"), (["--output", "porcelain", "--server-type", "http"], "")]
)
def test_query_prints_the_continuation(server, flags, ending):
    assert openllm("query", STORY_PROMPT, *GREEDY, *flags, OPENLLM_ENDPOINT=server.address).ok == STORY_GREEDY + ending


def test_query_asks_a_question_with_chat_and_says_so_when_there_is_no_answer(server):
    query = ["query", "What is the capital of France?", *GREEDY, "--endpoint", server.address]
    answer = openllm(*query, "--chat").ok
    assert "Paris" in answer
    assert json.loads(openllm(*query, "--chat", "-o", "json").ok)["text"] + "\n" == answer
    with on_terminal(*query, "--sampling-params", 'logit_bias={"2": 100}') as terminal:
        assert "pass --chat" in until_exit(terminal)[1]


def test_query_as_json_is_one_object_or_one_a_line(server):
    query = ["query", STORY_PROMPT, *GREEDY, "--endpoint", server.address, "-o", "json"]
    assert json.loads(openllm(*query).ok)["outputs"][0]["text"] == STORY_GREEDY
    deltas = [json.loads(line) for line in openllm(*query, "--stream").ok.splitlines()]
    assert len(deltas) > 1
    assert "".join(delta["outputs"][0]["text"] for delta in deltas) == STORY_GREEDY


def test_query_keeps_streamed_choices_apart(server):
    fields = {"n": 3, "seed": 7, "temperature": 1, "max_new_tokens": 5}
    flags = [f"--sampling-params={name}={value}" for name, value in fields.items()]
    with HTTPClient(server.address) as client:
        expected = [choice.text for choice in client.generate(STORY_PROMPT, **fields).outputs]
    printed = openllm("query", STORY_PROMPT, *flags, "--endpoint", server.address, "-o", "porcelain").ok
    assert printed.split("\0") == expected


def test_query_shows_the_servers_refusal(server):
    assert "8192" in openllm("query", "--endpoint", server.address, stdin=b"word " * 9000).error


def test_query_says_when_no_server_runs():
    with closed_port() as port:
        assert "openllm start" in openllm("query", "Hi", "--endpoint", f"127.0.0.1:{port}").error


def test_query_gives_up_at_its_timeout():
    with scripted(stall) as server:
        assert "nothing for 0.5 s" in openllm("query", "Hi", "--endpoint", server.address, "--timeout", 0.5).error


@pytest.mark.parametrize("piped", ["café\ntwo", "café\ntwo \n  \n", "\ufeffcafé\r\ntwo\r\n", "café\rtwo\r"], ids=ascii)
def test_a_piped_prompt_is_the_same_however_it_was_saved(piped):
    stops = ["--sampling-params", "stop=a=b", "--sampling-params", 'stop=["\\n"]']
    with scripted(reply(generation("ok"))) as server:
        assert openllm("query", "--no-stream", *stops, "--endpoint", server.address, stdin=piped.encode()).ok == "ok\n"
    assert server.requests[0].body == {"prompt": "café\ntwo", "stop": ["a=b", "\n"]}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_refused(encoding):
    assert "not UTF-8" in openllm("run", stdin="a café".encode(encoding)).error


def test_a_models_text_cannot_drive_the_terminal_but_reaches_a_pipe_whole():
    text = "a\x1b]0;title\x07\x1b[31mb\tc"
    with scripted(stream([event(generation(text)), DONE])) as server:
        assert openllm("query", "Hi", "--endpoint", server.address).ok == text + "\n"
        with on_terminal("query", "Hi", "--endpoint", server.address) as terminal:
            assert until_exit(terminal) == (0, "a]0;title[31mb\tc\r\n")


def test_ctrl_c_ends_a_query_and_hangs_up():
    with scripted(stream([event(generation("first", finished=False))], then=stall)) as server:
        with on_terminal("query", "Hi", "--endpoint", server.address) as terminal:
            terminal.expect("first")
            terminal.sendintr()
            status, output = until_exit(terminal)
        assert server.hung_up.wait(60)
    assert (status, output.replace("^C", "").strip()) == (130, "")


def test_a_reader_that_leaves_ends_a_query_quietly(server):
    reader, writer = os.pipe()
    os.close(reader)
    command = [*COMMAND, "query", STORY_PROMPT, "--endpoint", server.address, "--sampling-params", "ignore_eos=true"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, check=False)
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


def test_embed_in_each_form(server):
    with HTTPClient(server.address) as client:
        expected = [pytest.approx(vector, abs=1e-5) for vector in client.embed(["a cat", "a dog"]).embeddings]
    embed = ["embed", "--endpoint", server.address]
    assert json.loads(openllm(*embed, "a cat", "a dog", "-o", "json").ok)["embeddings"] == expected
    lines = openllm(*embed, "-o", "porcelain", stdin=b"a cat\r\n\r\na dog\r\n").ok.splitlines()
    assert [[float(number) for number in line.split("\t")] for line in lines] == expected
    header, cat, _ = plain(openllm(*embed, "a cat", "a dog").ok).splitlines()
    assert header.split() == ["TEXT", "SIZE", "VECTOR"]
    assert cat.startswith("a cat  384")
