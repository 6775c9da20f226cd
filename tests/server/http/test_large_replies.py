"""A large reply is made a piece at a time, and says what a small one would."""

import asyncio
import json
import random

import pytest

from openllm.server.http import sse
from openllm.server.http.encoding import PIECE_BYTES, json_pieces, lazily
from tests.support.wire import HELLO, events

LONG = {"temperature": 0, "ignore_eos": True}


def random_json(rng, lazy, depth=0):
    """As a reply is built: what is lazy lies in objects and in lists of objects."""
    kind, size = rng.randrange(5 if depth < 4 else 2), rng.randrange(4)
    if kind == 0:
        return rng.choice([None, True, 7, -0.5, 'é\u2028"😀', "x" * PIECE_BYTES, [], [1, {"a": []}]])
    if kind == 1:
        return lazy([{"n": rng.random()} for _ in range(size)])
    if kind == 2:
        return [{"a": random_json(rng, lazy, depth + 1)} for _ in range(size)]
    return {rng.choice([f'"é{number}', number]): random_json(rng, lazy, depth + 1) for number in range(size)}


def test_an_event_in_pieces_has_the_bytes_of_a_whole_one():
    async def compare():
        for seed in range(300):
            whole, lazy = (random_json(random.Random(seed), kind) for kind in (list, lazily))
            assert await sse.large_event(lazy, "name") == sse.event(whole, "name")

    asyncio.run(compare())


def test_no_more_is_made_than_is_read_and_other_tasks_run_between_pieces():
    made = []

    async def read():
        pieces = json_pieces({"choices": [{"rows": lazily(made.append(0) or "x" * 1000 for _ in range(10**6))}]})
        await anext(pieces)
        for count in range(2, 6):
            turns = []
            asyncio.get_running_loop().call_soon(turns.append, 1)
            await anext(pieces)
            assert turns and len(made) <= count * (PIECE_BYTES // 1000 + 1)
        await pieces.aclose()

    asyncio.run(read())


def test_a_stream_that_never_has_to_wait_still_gives_way():
    async def send(message):
        pass

    async def write():
        writer, turns = sse.EventWriter(send), []
        asyncio.get_running_loop().call_soon(turns.append, 1)
        for _ in range(PIECE_BYTES // 100 + 1):
            await writer.write(bytes(100))
        assert turns

    asyncio.run(write())


def test_a_long_echo_is_the_same_for_each_choice_plain_and_streamed(server):
    body = {"prompt": list(range(1000, 1060)), "max_tokens": 2, "echo": True, "logprobs": 20} | LONG
    (alone,) = server.http.post("/v1/completions", json=body).json()["choices"]
    assert {len(column) for column in alone["logprobs"].values()} == {62}
    many = server.http.post("/v1/completions", json=body | {"n": 3})
    assert many.headers["transfer-encoding"] == "chunked"
    assert many.json()["choices"] == [alone | {"index": index} for index in range(3)]
    chunks = events(server.http.post("/v1/completions", json=body | {"stream": True}))
    for name, column in alone["logprobs"].items():
        assert [item for chunk in chunks for item in chunk["choices"][0]["logprobs"][name]] == column


def test_a_long_native_reply_has_every_field(server):
    body = {"prompt": "one two " * 20, "llm_config": {"max_new_tokens": 1, "logprobs": 2} | LONG}
    short = server.http.post("/v1/generate", json=body).json()
    body["llm_config"]["prompt_logprobs"] = 2
    plain = server.http.post("/v1/generate", json=body).json()
    (streamed,) = events(server.http.post("/v1/generate_stream", json=body))
    for reply in (plain, streamed):
        assert (list(reply), reply["outputs"]) == (list(short), short["outputs"])
        assert len(reply["prompt_logprobs"]) == len(reply["prompt_token_ids"]) > 40


@pytest.mark.parametrize("best_of", [1, 2])
def test_long_logprobs_agree_over_chat_and_responses(server, best_of):
    shared = {"top_logprobs": 20, "max_new_tokens": 34, "best_of": best_of, "logit_bias": {"2": -100}} | LONG
    chat = {"messages": HELLO, "logprobs": True} | shared
    expected = server.http.post("/v1/chat/completions", json=chat).json()["choices"][0]["logprobs"]["content"]
    chunks = events(server.http.post("/v1/chat/completions", json=chat | {"stream": True}))
    assert [row for chunk in chunks[1:] for row in chunk["choices"][0]["logprobs"]["content"]] == expected
    lines = server.http.post("/v1/responses", json={"input": HELLO, "stream": True} | shared).text.splitlines()
    *_, done, part, item, last = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
    plain = server.http.post("/v1/responses", json={"input": HELLO} | shared).json()
    texts = [
        done,
        part["part"],
        *(each["content"][0] for each in (item["item"], *last["response"]["output"], *plain["output"])),
    ]
    assert len(expected) == 34 and [text["logprobs"] for text in texts] == [expected] * 5
