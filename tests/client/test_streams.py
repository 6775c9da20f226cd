from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from openllm_client import ServerConnectionError, ServerTimeoutError
from openllm_client.sse import EventParser
from openllm_core.exceptions import GenerationError
from tests.support.scripted_server import DONE, drop, event, generation, scripted, stall, stream

TEXTS = ["one\u2028two\u2029", " 😀\x85\n", "data: [DONE]"]
WIRE = b"".join(event(generation(text, finished=text == TEXTS[-1])) for text in TEXTS) + DONE
FIRST = event(generation("first", finished=False))


def bytewise(data):
    return [data[i : i + 1] for i in range(len(data))]


@pytest.mark.parametrize(
    "pieces",
    [
        pytest.param([WIRE], id="three events in one read"),
        pytest.param(bytewise(WIRE), id="byte by byte"),
        pytest.param(bytewise(WIRE.replace(b"\n", b"\r\n")), id="CRLF, byte by byte"),
        pytest.param([b": waiting\n\n", WIRE.replace(b"\n\n", b"\n\n: ping\n\n")], id="comments"),
    ],
)
def test_the_same_events_however_the_bytes_arrive(connect, pieces):
    with scripted(stream(pieces)) as server:
        deltas = list(connect(server.address).generate_iterator("p"))
    assert [delta.outputs[0].text for delta in deltas] == TEXTS
    assert [delta.finished for delta in deltas] == [False, False, True]


LINES = st.text(st.characters(codec="utf-8", exclude_characters="\r\n"), max_size=8)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.lists(LINES, min_size=1, max_size=3), max_size=4), st.sampled_from(["\n", "\r\n", "\r"]), st.data())
def test_the_parser_returns_what_was_sent_wherever_it_is_cut(events, newline, data):
    wire = "".join("".join(f"data: {line}{newline}" for line in lines) + newline for lines in events).encode()
    cuts = sorted({0, len(wire), *data.draw(st.lists(st.integers(0, len(wire))))})
    parser = EventParser()
    parsed = [found for start, end in pairwise(cuts) for found in parser.feed(wire[start:end])]
    assert parsed == ["\n".join(lines).encode() for lines in events]


@pytest.mark.parametrize(
    ("script", "expected", "message"),
    [
        (stream([FIRST], then=drop), ServerConnectionError, "broke"),
        (stream([FIRST]), ServerConnectionError, "ended before the answer"),
        (stream([FIRST], then=stall), ServerTimeoutError, "sent nothing for 2 s"),
        (stream([FIRST, event({"error": {"message": "step failed"}}), DONE]), GenerationError, "^step failed$"),
    ],
)
def test_a_stream_that_fails_midway_raises_and_is_not_replayed(connect, script, expected, message):
    with scripted(script) as server:
        chunks = connect(server.address, 2 if expected is ServerTimeoutError else 60).generate_stream("p")
        assert next(chunks).text == "first"
        with pytest.raises(expected, match=message):
            next(chunks)
    assert len(server.requests) == 1


def test_a_chat_does_not_mix_the_choices_of_a_server_whose_default_is_several(connect):
    pieces = [
        event({"choices": [{"index": index % 2, "delta": {"content": text}}]}) for index, text in enumerate("aAbB")
    ]
    with scripted(stream([*pieces, DONE])) as server:
        deltas = connect(server.address).chat_iterator([{"role": "user", "content": "Hi"}])
        assert "".join(delta.text for delta in deltas) == "ab"


def test_closing_a_stream_hangs_up(connect):
    with scripted(stream([FIRST], then=stall)) as server:
        chunks = connect(server.address).generate_stream("p")
        next(chunks)
        assert not server.hung_up.is_set()
        chunks.close()
        assert server.hung_up.wait(60)
