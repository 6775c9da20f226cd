"""Autocomplete on /infill and /v1/completions, and llama-server's other small routes."""

import json

import httpx
import pytest

from tests.support.puppet import CONTEXT_LENGTH, INFILL, LINES, saying
from tests.support.wire import refusal

PREFIX, SUFFIX, MIDDLE, PAD, SEPARATOR = INFILL
GAP = {"input_prefix": "the cat", "input_suffix": "is here"}


def infill(puppet, **fields):
    return puppet.http.post("/infill", json=GAP | fields).raise_for_status().json()


def test_a_completion_fills_the_gap_as_infill_does(puppet):
    fields = saying("Sure", PAD)
    reply = puppet.http.post("/v1/completions", json={"prompt": "the cat", "suffix": "is here", **fields}).json()
    assert (reply["choices"][0]["text"], reply["choices"][0]["finish_reason"]) == ("Sure", "stop")
    filled = infill(puppet, input_prefix="the", prompt=" cat", **fields)
    assert (filled["content"], filled["stop"], filled["stop_type"], filled["tokens"]) == ("Sure", True, "eos", [])
    assert filled["tokens_evaluated"] == reply["usage"]["prompt_tokens"]
    assert (filled["tokens_predicted"], filled["truncated"]) == (2, False)


def test_a_stream_ends_with_the_whole_record_and_no_done(puppet):
    response = puppet.http.post("/infill", json=GAP | saying(*LINES) | {"stream": True, "stop": ["three"]})
    *pieces, last = [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: ")]
    assert "".join(piece["content"] for piece in pieces) == "one\n  two\n "
    assert not any(piece["stop"] for piece in pieces)
    assert (last["content"], last["stop"], last["stop_type"], last["stopping_word"]) == ("", True, "word", "three")


@pytest.mark.parametrize(
    ("fields", "content"),
    [({"n_indent": 2}, "one\n  two\n "), ({"n_indent": 3}, "one\n  "), ({"n_indent": 1}, "".join(LINES))],
)
def test_a_shallow_line_ends_the_reply(puppet, fields, content):
    reply = infill(puppet, n_predict=3, **saying(*LINES), **fields)
    assert (reply["content"], reply["stop_type"]) == (content, "limit")


def test_once_its_time_is_up_a_reply_ends_with_its_line(puppet):
    bias = saying(LINES[0])["logit_bias"]
    reply = infill(puppet, n_predict=900, logit_bias=bias, t_max_predict_ms=1, return_tokens=True)
    assert (reply["content"], reply["stop_type"]) == (LINES[0] * len(reply["tokens"]), "limit")
    assert 0 < len(reply["tokens"]) < 900


def test_llama_vims_requests_warm_the_cache_and_pick_their_fields(puppet):
    common = {"input_extra": [{"text": "Once upon a time " * 20, "filename": "a.py", "time": [1]}], "id_slot": 0}
    common |= {"samplers": ["top_k", "top_p", "infill"], "cache_prompt": True, "t_max_prompt_ms": 500}
    assert infill(puppet, input_prefix="", input_suffix="", n_predict=0, response_fields=[""], **common) == {}
    reply = infill(puppet, response_fields=["content", "timings/cache_n"], **common, **saying("Sure", PAD))
    assert (reply.keys(), reply["content"]) == ({"content", "timings/cache_n"}, "Sure")
    assert reply["timings/cache_n"] >= 80
    assert infill(puppet, n_predict=0)["content"] == ""


def test_a_long_input_is_cut_only_on_request(puppet):
    long = GAP | {"input_prefix": "z" * 2 * CONTEXT_LENGTH, "n_predict": 24}
    assert refusal(puppet.http.post("/infill", json=long)).code == "context_length_exceeded"
    reply = infill(puppet, **long, truncate=True)
    assert reply["truncated"]
    assert CONTEXT_LENGTH - 28 < reply["tokens_evaluated"] <= CONTEXT_LENGTH - 24


@pytest.mark.parametrize("fields", [{"mirostat": 2}, {"n_probs": 3}, {"input_suffix": None}, {"n_cmpl": 2}])
def test_what_infill_cannot_honour_is_refused_by_name(puppet, fields):
    assert [refusal(puppet.http.post("/infill", json=GAP | fields)).param] == list(fields)


def test_a_suffix_needs_the_tokens_and_a_text_and_no_echo(server, puppet):
    assert refusal(server.http.post("/infill", json=GAP)).param == "input_suffix"
    for fields in ({"prompt": [5]}, {"prompt": "a", "echo": True}):
        assert refusal(puppet.http.post("/v1/completions", json=fields | {"suffix": "b"})).param == "suffix"


def test_tokenize_takes_llama_servers_fields(puppet):
    def tokens(**fields):
        return puppet.http.post("/tokenize", json=fields).raise_for_status().json()["tokens"]

    assert tokens(content="a", add_special=True) == tokens(prompt="a") == [1, *tokens(content="a")]
    assert tokens(content="</s>") == [2]
    assert 2 not in (plain := tokens(content="</s>", parse_special=False))
    assert puppet.http.post("/detokenize", json={"tokens": plain}).json()["content"] == "</s>"
    assert [token["piece"] for token in tokens(content="aé", with_pieces=True)] == [" a", [195], [169]]


@pytest.mark.parametrize("path", ["/health", "/v1/health"])
def test_health_needs_no_key(puppet, path):
    assert httpx.get(puppet.address + path, trust_env=False).json() == {"status": "ok"}
