import json
import random

import pytest

from openllm.llm.streams import join_deltas
from openllm.text.replies.reply import THINKING_TAGS, ReplyFormat, ReplyParser
from openllm.text.replies.tool_formats import LLAMA3, MISTRAL, TAGGED, read_bare_calls, read_forced_calls

PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}, "extra": {"type": "object"}}
PROPERTIES |= {"flag": {"type": "boolean"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
TOOLS = {"write": {"properties": PROPERTIES}, "write_all": {"properties": PROPERTIES}}
STRINGS = ["", "12", "a b", 'say "}"', "back\\slash\\", "two\nlines\n", "😀", "</tool_call>", "[TOOL_CALLS]", "{[", "<"]
THINK = THINKING_TAGS[0]


def as_json(name, arguments, key="arguments", **rest):
    return json.dumps({"name": name, key: arguments, **rest}, ensure_ascii=False)


def as_tags(name, arguments):
    values = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function={name}>\n{parameters}</function>"


def tagged(bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


WRITERS = {
    "hermes": (TAGGED.read_body, lambda calls: tagged(as_json(*call) for call in calls)),
    "hermes, name last": (
        TAGGED.read_body,
        lambda calls: tagged(json.dumps({"arguments": given, "name": name}, indent=2) for name, given in calls),
    ),
    "hermes, quoted": (TAGGED.read_body, lambda calls: tagged(as_json(n, json.dumps(given)) for n, given in calls)),
    "qwen3-coder": (TAGGED.read_body, lambda calls: tagged(as_tags(*call) for call in calls)),
    "llama3, tag": (LLAMA3.read_body, lambda calls: "<|python_tag|>" + "; ".join(as_json(*call) for call in calls)),
    "mistral": (MISTRAL.read_body, lambda calls: f"[TOOL_CALLS] [{', '.join(as_json(*c, id='a') for c in calls)}]"),
    "mistral, newer": (
        MISTRAL.read_body,
        lambda calls: "".join(f"[TOOL_CALLS]{name}[CALL_ID]a[ARGS]{json.dumps(given)}" for name, given in calls),
    ),
    "llama3, bare": (LLAMA3.read_body, lambda calls: "; ".join(as_json(*call, key="parameters") for call in calls)),
    "forced, bare": (read_forced_calls, lambda calls: f"[{','.join(as_json(*call) for call in calls)}]"),
}


def deltas_of(reply_format, pieces):
    parser = ReplyParser(reply_format)
    return [*(parser.feed(piece, last=False) for piece in pieces), parser.feed("", last=True)]


def parse(reply_format, pieces):
    reply = join_deltas(deltas_of(reply_format, pieces))
    return reply.reasoning, reply.text, [(call.name, call.arguments) for call in reply.tool_calls]


def cut(generator, text):
    places = sorted(generator.choices(range(len(text) + 1), k=generator.randint(0, len(text))))
    return [text[start:end] for start, end in zip([0, *places], [*places, len(text)], strict=True)]


def random_call(generator):
    values = {"text": generator.choice(STRINGS), "count": generator.randint(-5, 500), "flag": generator.random() < 0.5}
    values |= {"extra": {"list": [1, {"deep": generator.choice(STRINGS)}]}, "note": generator.choice([None, "7"])}
    return generator.choice([*TOOLS]), dict(generator.sample([*values.items()], generator.randint(0, 5)))


@pytest.mark.parametrize("style", WRITERS)
def test_calls_come_back_however_the_reply_is_cut(style):
    (read_body, write), generator = WRITERS[style], random.Random(0)
    for _ in range(150):
        calls = [random_call(generator) for _ in range(generator.randint(1, 3))]
        thought = generator.choice([None, "Is a < b?\n\nI could <tool_call>."])
        text = "" if "bare" in style else generator.choice(["", "Let me see <b>."])
        reply = (f"<think>\n{thought}\n</think>\n\n" if thought else "") + (text and f"{text}\n") + write(calls)
        deltas = deltas_of(ReplyFormat(read_body, TOOLS, thinking=THINK), cut(generator, reply))
        whole = join_deltas(deltas)
        assert (whole.reasoning, whole.text) == (thought, text)
        assert [(call.name, json.loads(call.arguments)) for call in whole.tool_calls] == calls
        labels = [(piece.index, piece.id) for delta in deltas for piece in delta.tool_calls]
        assert labels == sorted(labels)
        assert len(set(labels)) == len({call.id for call in whole.tool_calls}) == len(calls)


@pytest.mark.parametrize("style", WRITERS)
def test_a_damaged_reply_is_read_alike_streamed_and_plain(style):
    (read_body, write), generator = WRITERS[style], random.Random(1)
    reply_format = ReplyFormat(read_body, TOOLS, thinking=THINK)
    for _ in range(300):
        reply = "<think>Hm </think> " + write([random_call(generator), random_call(generator)])
        start, end = sorted(generator.choices(range(len(reply) + 1), k=2))
        reply = reply[:start] + generator.choice(["", reply[end:], '"' + reply[start:], "{" + reply[end:]])
        assert parse(reply_format, cut(generator, reply)) == parse(reply_format, [reply]), reply


@pytest.mark.parametrize("read_body", [TAGGED.read_body, LLAMA3.read_body, MISTRAL.read_body, read_bare_calls])
@pytest.mark.parametrize(
    "text",
    [
        " plain text \n",
        "a <tool_ b [TOOL",
        '{"name": "Ada", "parameters": {}}',
        '{"name": "write"}',
        '[{"age": 3}, 4]',
        '{"name": ["write"], "arguments": 1',
        "<tool_call> is a tag, <think> another.",
        "[1] {",
    ],
)
def test_text_that_is_no_call_comes_through_whole(read_body, text):
    assert parse(ReplyFormat(read_body, TOOLS, thinking=THINK), text) == (None, text, [])


@pytest.mark.parametrize("style", ["hermes", "qwen3-coder", "mistral", "mistral, newer", "llama3, bare"])
def test_arguments_stream_before_the_call_ends(style):
    read_body, write = WRITERS[style]
    reply = write([("write", {"text": "a long file"})])
    deltas = deltas_of(ReplyFormat(read_body, TOOLS), reply[: reply.index(" file")])[:-1]
    assert join_deltas(deltas).tool_calls[0].arguments == '{"text": "a long'


def test_only_the_first_call_counts_unless_they_may_be_parallel():
    reply = tagged([as_json("write", {}), as_json("write_all", {"count": 1})])
    assert parse(ReplyFormat(TAGGED.read_body, TOOLS, parallel=False), reply) == (None, "", [("write", "{}")])


@pytest.mark.parametrize("body", ['{"name": "write"}', '{"name": "write", "arguments": null}'])
def test_a_call_without_arguments(body):
    assert parse(ReplyFormat(TAGGED.read_body, TOOLS), tagged([body])) == (None, "", [("write", "{}")])


@pytest.mark.parametrize(
    ("starts_thinking", "reply", "reasoning", "text"),
    [
        (True, "Hm.\n</think>\n\nYes. ", "Hm.", "Yes. "),
        (True, "<think>Hm.</think>Yes.", "Hm.", "Yes."),
        (True, "Cut short </thi", "Cut short </thi", ""),
        (False, "\n<think>\n\n</think>\n\nYes.", None, "Yes."),
        (False, "<thin", None, "<thin"),
    ],
)
def test_reasoning(starts_thinking, reply, reasoning, text):
    assert parse(ReplyFormat(thinking=THINK, starts_thinking=starts_thinking), reply) == (reasoning, text, [])


@pytest.mark.parametrize(
    ("tags", "text", "thoughts"),
    [
        (THINKING_TAGS[2], "<|channel>thought\nAdd them.\n<channel|>It is 4.", "Add them."),
        (THINKING_TAGS[2], "It is 4.", None),
        (
            THINKING_TAGS[3],
            f"<|channel|>analysis<|message|>Add them.<|end|>{THINKING_TAGS[3].answer}It is 4.",
            "Add them.",
        ),
        (THINKING_TAGS[3], "<|channel|>final<|message|>It is 4.", None),
        (THINKING_TAGS[3], "It is 4.", None),
    ],
)
def test_the_channels_of_gemma_4_and_gpt_oss(tags, text, thoughts):
    for pieces in ([text], text):
        assert parse(ReplyFormat(thinking=tags), pieces) == (thoughts, "It is 4.", [])


def test_a_parser_is_shown_every_special_token_of_its_tags():
    assert [set(tags.markers) for tags in THINKING_TAGS] == [
        {"<think>", "</think>"},
        {"[THINK]", "[/THINK]"},
        {"<|channel>", "<channel|>"},
        {"<|start|>", "<|channel|>", "<|message|>", "<|end|>"},
    ]
