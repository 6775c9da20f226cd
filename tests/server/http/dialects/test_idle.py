"""While a stream has nothing to say it sends events that add nothing, and the official packages gather the same."""

import itertools
from pathlib import Path

import anthropic
import openai
import pytest

from tests.support.puppet import CITY, END, PATCH_CALL, THOUGHT, WEATHER_CALL, save_puppet, saying
from tests.support.server import PATIENCE, ServerProcess
from tests.support.wire import HELLO, json_lines


@pytest.fixture(scope="module")
def slow(tmp_path_factory):
    folder = save_puppet(tmp_path_factory.mktemp("slow"))
    with ServerProcess(folder, llm_class="slow_llm:SlowLLM", cwd=Path(__file__).parents[2]) as process:
        yield process


@pytest.fixture
def client(slow):
    with openai.OpenAI(base_url=f"{slow.address}/v1", api_key="none", max_retries=0, timeout=PATIENCE) as client:
        yield client


def test_a_chat_gets_empty_deltas(client):
    with client.chat.completions.stream(model="", messages=HELLO, extra_body=saying("Sure", END)) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        assert stream.get_final_completion().choices[0].message.content == "Sure"
    assert [delta.role for delta in deltas] == ["assistant"] + [None] * (len(deltas) - 1)
    assert 2 < [delta.content for delta in deltas].index("Sure") < len(deltas) - 3


def test_ollamas_stream_gets_empty_parts_and_no_comments(slow):
    lines = json_lines(slow.http.post("/api/chat", json={"messages": HELLO, "options": saying("Sure", END)}))
    texts = [line["message"]["content"] for line in lines]
    assert ("".join(texts), [line["done"] for line in lines].index(True)) == ("Sure", len(lines) - 1)
    assert 2 < texts.index("Sure") < len(texts) - 3


def test_a_response_is_in_progress_and_then_gets_empty_deltas(client):
    fields = {"tools": [{"type": "custom", "name": "patch"}], **saying(*THOUGHT, "Sure", *PATCH_CALL, END)}
    with client.responses.stream(model="", input="Hello", extra_body=fields) as stream:
        events, response = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[1:4]] == ["response.in_progress"] * 3
    idle = {event.type.split(".")[1] for event in events if getattr(event, "delta", None) == ""}
    assert idle == {"reasoning_text", "output_text", "custom_tool_call_input"}
    assert (response.output[0].content[0].text, response.output_text) == ("Hmm", "Sure")
    assert response.output[2].input == 'a\n"b"'


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        (["Sure"], [("text", "Sure")]),
        ([*THOUGHT, *WEATHER_CALL], [("text", ""), ("thinking", "Hmm"), ("tool_use", {"days": 2, "city": "Oslo"})]),
    ],
)
def test_a_message_opens_a_text_early_and_gets_empty_deltas(slow, tokens, expected):
    request = {"model": "", "messages": HELLO, "max_tokens": 9, "tools": [{"name": "weather", "input_schema": CITY}]}
    with (
        anthropic.Anthropic(base_url=slow.address, api_key="none", max_retries=0, timeout=PATIENCE) as client,
        client.messages.stream(**request, extra_body=saying(*tokens, END)) as stream,
    ):
        deltas, message = [event for event in stream if event.type == "content_block_delta"], stream.get_final_message()
    fields = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    assert [(block.type, getattr(block, fields[block.type])) for block in message.content] == expected
    for _, own in itertools.groupby(deltas, lambda event: event.index):
        assert sum("" in event.delta.to_dict().values() for event in own) > 1
