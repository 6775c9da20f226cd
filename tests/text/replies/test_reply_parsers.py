import json
import random

import pytest

from openllm.llm.streams import join_deltas
from openllm.text.replies import formats
from openllm.text.replies.formats import CALL_FORMATS, CHANNELS, THINK, THOUGHT_CHANNEL
from openllm.text.replies.parser import ReplyFormat, ReplyParser

PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}, "extra": {"type": "object"}}
PROPERTIES |= {"flag": {"type": "boolean"}, "note": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
TOOLS = {"write": {"properties": PROPERTIES}, "write_all": {"properties": PROPERTIES}}
STRINGS = ["", "12", "a b", 'say "}"', "back\\slash\\", "two\nlines\n", "😀", "</tool_call>", "[TOOL_CALLS]", "{[", "<"]
TAGGED, LLAMA3, MISTRAL = (formats.HERMES, formats.QWEN), CALL_FORMATS[-1], formats.MISTRAL


def reading(calls, **fields):
    return ReplyFormat(THINK, calls, TOOLS)._replace(**fields)


def as_json(name, arguments, key="arguments", **rest):
    return json.dumps({"name": name, key: arguments, **rest}, ensure_ascii=False)


def as_tags(name, arguments):
    values = {key: json.dumps(value) if isinstance(value, dict) else value for key, value in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<function={name}>\n{parameters}</function>"


def tagged(bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


WRITERS = {
    "hermes": (TAGGED, lambda calls: tagged(as_json(*call) for call in calls)),
    "hermes, name last": (
        TAGGED,
        lambda calls: tagged(json.dumps({"arguments": given, "name": name}, indent=2) for name, given in calls),
    ),
    "hermes, quoted": (TAGGED, lambda calls: tagged(as_json(n, json.dumps(given)) for n, given in calls)),
    "qwen3-coder": (TAGGED, lambda calls: tagged(as_tags(*call) for call in calls)),
    "llama3, tag": (LLAMA3, lambda calls: "<|python_tag|>" + "; ".join(as_json(*call) for call in calls)),
    "mistral": (MISTRAL, lambda calls: f"[TOOL_CALLS] [{', '.join(as_json(*c, id='a') for c in calls)}]"),
    "mistral, newer": (
        MISTRAL,
        lambda calls: "".join(f"[TOOL_CALLS]{name}[CALL_ID]a[ARGS]{json.dumps(given)}" for name, given in calls),
    ),
    "llama3, bare": (LLAMA3, lambda calls: "; ".join(as_json(*call, key="parameters") for call in calls)),
}


def described(form):
    return lambda calls: form.write([{"id": "a", "function": {"name": n, "arguments": given}} for n, given in calls])


WRITERS |= {
    f"{'' if form.lead and group is not formats.HARMONY else 'bare '}{form.open}{form.head}": (group, described(form))
    for group in CALL_FORMATS
    for form in group
    if "to={name}" not in form.head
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
    (group, write), generator = WRITERS[style], random.Random(0)
    for _ in range(60):
        calls = [random_call(generator) for _ in range(generator.randint(1, 3))]
        thought = generator.choice([None, "Is a < b?\n\nI could <tool_call>."])
        text = "" if "bare" in style else generator.choice(["", "Let me see <b>."])
        reply = (f"<think>\n{thought}\n</think>\n\n" if thought else "") + (text and f"{text}\n") + write(calls)
        deltas = deltas_of(reading(group), cut(generator, reply))
        whole = join_deltas(deltas)
        assert (whole.reasoning, whole.text) == (thought, text)
        assert [(call.name, json.loads(call.arguments)) for call in whole.tool_calls] == calls
        labels = [(piece.index, piece.id) for delta in deltas for piece in delta.tool_calls]
        assert labels == sorted(labels)
        assert len(set(labels)) == len({call.id for call in whole.tool_calls}) == len(calls)


@pytest.mark.parametrize("style", WRITERS)
def test_a_damaged_reply_is_read_alike_streamed_and_plain(style):
    (group, write), generator = WRITERS[style], random.Random(1)
    reply_format = reading(group)
    for _ in range(80):
        reply = "<think>Hm </think> " + write([random_call(generator), random_call(generator)])
        start, end = sorted(generator.choices(range(len(reply) + 1), k=2))
        reply = reply[:start] + generator.choice(["", reply[end:], '"' + reply[start:], "{" + reply[end:]])
        assert parse(reply_format, cut(generator, reply)) == parse(reply_format, [reply]), reply


@pytest.mark.parametrize("group", [TAGGED, LLAMA3, MISTRAL])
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
def test_text_that_is_no_call_comes_through_whole(group, text):
    assert parse(reading(group), text) == (None, text, [])


@pytest.mark.parametrize("style", ["hermes", "qwen3-coder", "mistral", "mistral, newer", "llama3, bare"])
def test_arguments_stream_before_the_call_ends(style):
    group, write = WRITERS[style]
    reply = write([("write", {"text": "a long file"})])
    deltas = deltas_of(reading(group), reply[: reply.index(" file")])[:-1]
    assert join_deltas(deltas).tool_calls[0].arguments == '{"text": "a long'


def test_only_the_first_call_counts_unless_they_may_be_parallel():
    reply = tagged([as_json("write", {}), as_json("write_all", {"count": 1})])
    assert parse(reading(TAGGED, parallel=False), reply) == (None, "", [("write", "{}")])


@pytest.mark.parametrize("body", ['{"name": "write"}', '{"name": "write", "arguments": null}'])
def test_a_call_without_arguments(body):
    assert parse(reading(TAGGED), tagged([body])) == (None, "", [("write", "{}")])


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
    assert parse(ReplyFormat(THINK, starts_thinking=starts_thinking), reply) == (reasoning, text, [])


FINAL = "<|channel|>final<|message|>It is 4."
ANALYSIS = "<|channel|>analysis<|message|>Add them.<|end|><|start|>assistant"


@pytest.mark.parametrize(
    ("framing", "text", "thoughts"),
    [
        (THOUGHT_CHANNEL, "<|channel>thought\nAdd them.\n<channel|>It is 4.", "Add them."),
        (THOUGHT_CHANNEL, "It is 4.", None),
        (CHANNELS, ANALYSIS + FINAL, "Add them."),
        (CHANNELS, FINAL, None),
        (CHANNELS, "It is 4.", None),
    ],
)
def test_the_channels_of_gemma_4_and_gpt_oss(framing, text, thoughts):
    for pieces in ([text], text):
        assert parse(ReplyFormat(framing), pieces) == (thoughts, "It is 4.", [])


def test_thoughts_a_remark_and_a_call_of_gpt_oss_come_apart():
    remark = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    text = ANALYSIS + remark + '<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"count": 1}'
    assert parse(ReplyFormat(CHANNELS, formats.HARMONY, TOOLS), text) == (
        "Add them.",
        "Wait.",
        [("write", '{"count": 1}')],
    )


@pytest.mark.parametrize(
    "reply",
    [
        "Hm.</think>\n<function=pin>\n<parameter=version>\n3.10\n</parameter>\n<parameter=n>\n1\n</parameter>\n</function>",
        "Hm.</think><tool_call>\n<function=pin>\n<parameter=version>\n3.10\n<parameter=n>\n1\n</function>\n</tool_call>",
        "Hm.\n<tool_call>\n<function=pin>\n<parameter=version>\n3.10\n</parameter>\n<parameter=n>\n1\n</parameter>",
    ],
)
def test_calls_as_qwen_gets_them_wrong(reply):
    versions = {"properties": {"version": {"$ref": "#/$defs/Version"}}, "$defs": {"Version": {"enum": ["3.9", "3.10"]}}}
    group = next(group for group in CALL_FORMATS if group[0] is formats.QWEN)
    reply_format = ReplyFormat(THINK, group, {"pin": versions}, starts_thinking=True)
    assert parse(reply_format, reply) == ("Hm.", "", [("pin", '{"version": "3.10", "n": 1}')])


def test_a_reply_is_over_when_something_else_follows_its_calls():
    parser = ReplyParser(reading([formats.GRANITE]))
    parser.feed('<|tool_call|>[{"name": "write", "arguments": {}}]\n')
    assert (parser.has_calls, parser.is_over) == (True, False)
    assert (parser.feed("It is sunny").text, parser.is_over) == ("", True)


def test_python_literals():
    reply = (
        """<|tool_call_start|>[write(text='it\\'s "a", \\u00e9', extra={'a': (1, None)}, flag=True)]<|tool_call_end|>"""
    )
    [(_, arguments)] = parse(reading([formats.PYTHON]), reply)[2]
    assert json.loads(arguments) == {"text": 'it\'s "a", é', "extra": {"a": [1, None]}, "flag": True}
