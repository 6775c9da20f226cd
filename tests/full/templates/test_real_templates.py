"""Every chat template for text in llama.cpp's source, with conversations as agents have them."""

import itertools
import json
import re
from types import SimpleNamespace

import llguidance
import pytest

from openllm.engine.constraints.replies import ReplyConstraint
from openllm.engine.constraints.vocabulary import Vocabulary
from openllm.llm.streams import join_deltas
from openllm.text.chat_plan import plan_chat
from openllm.text.replies.notation import pattern_of
from openllm.text.response_format import Structure
from openllm.text.templates.chat_format import ChatFormat, common_length
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.fitting import probe_messages
from tests.support.llama_cpp_source import chat_templates

TEMPLATES = {name: text for name, text in chat_templates().items() if not re.search("tts|ASR|translate", name)}
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
PROPERTIES = {key: {**schema, "description": key} for key, schema in PROPERTIES.items()}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["text"]}
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Finds 8675309.", "parameters": PARAMETERS}}]
BARE_TOOLS = [{"type": "function", "function": {"name": "find"}}, {"type": "function", "function": {"name": "8675309"}}]
SHAPES = {
    "repeated system text": "S S S U A U",
    "late system text": "S U A U S A S U",
    "system text after a result": "S U C1 R1 S C2 R2",
    "repeated roles": "U U A A U U",
    "an opening greeting": "S A U",
    "no question": "S",
    "empty turns": "U A_ U_ A U",
    "a tool loop": "S U A1 R1 C2 R2 A U",
    "a user after a result": "U C1 R1 U A U",
    "parallel calls": "U A123 R1 R2 R3 A U",
    "results out of order": "U C123 R3 R1 R2 C4 R4",
    "a cut call": "U A1~ R1 A U",
    "a call with no result": "U C1~ U C23 R3 U",
    "a result with no call": "U R1 A U C2 U R2",
}


def format_of(name, tokenizer=None):
    return ChatFormat({"default": TEMPLATES[name]}, {"bos_token": "<s>", "eos_token": "</s>"}, tokenizer)


@pytest.fixture(scope="module", params=TEMPLATES)
def chat_format(request):
    return format_of(request.param)


@pytest.mark.parametrize("shape", SHAPES)
def test_no_conversation_is_refused_and_all_of_it_is_in_the_prompt(chat_format, shape):
    messages = probe_messages(SHAPES[shape])
    for tools in (None, TOOLS, BARE_TOOLS):
        prompt = chat_format.render(Conversation.read(messages, tools=tools))
        wanted = [*re.findall(r"\d{9}\b(?<!\d{10})", str(messages)), *(["8675309"] if tools else [])]
        assert [text for text in wanted if text not in prompt] == [], prompt


def test_late_system_text_leaves_the_prompt_before_it_as_it_was(chat_format):
    early, late = (chat_format.render(Conversation.read(probe_messages(shape))) for shape in ("S U A U", "S U A U S"))
    assert common_length(early, late) >= early.index("730194902")


TAG = re.compile(r"""<[|｜][^<>\s{}'"]+>|</?[a-z_]+\|?>|\[/?[A-Z_]+\]""")


def saying_everywhere(text):
    call = {"id": "abcdefgh0", "function": {"name": "find", "arguments": {"text": text, "tags": [text], text: 1}}}
    messages = [{"role": role, "content": text} for role in ("system", "user", "assistant", "tool", "user")]
    messages[2] |= {"reasoning_content": text, "tool_calls": [call]}
    messages[3]["tool_call_id"] = call["id"]
    function = {"name": "find", "description": text, "parameters": PARAMETERS}
    return Conversation.read(messages, tools=[{"type": "function", "function": function}])


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_messages_text_stays_text_and_is_not_changed(name):
    ids = {tag: rank for rank, tag in enumerate(dict.fromkeys(TAG.findall(f"<s></s>{TEMPLATES[name]}")))}
    guarded = format_of(name, SimpleNamespace(added_tokens=ids, special_ids=frozenset(ids.values())))

    def markers_in(prompt):
        pieces = (prompt[start:end] for start, end in itertools.pairwise([0, *prompt.cuts, len(prompt)]))
        return [tag for piece in pieces for tag in TAG.findall(piece) if tag in ids]

    harmless = saying_everywhere("a[0] < b | c")
    assert guarded.render(harmless) == format_of(name).render(harmless)
    assert markers_in(guarded.render(saying_everywhere("a" + "".join(ids)))) == markers_in(guarded.render(harmless))


def written_reply(chat_format, calls):
    """What the template writes for a turn of calls, from where the model would take over."""
    tool_calls = [
        {"id": f"abcdefgh{number}", "type": "function", "function": {"name": "find", "arguments": arguments}}
        for number, arguments in enumerate(calls)
    ]
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", "tool_calls": tool_calls}]
    whole = chat_format.render(Conversation.read(messages, tools=TOOLS, add_generation_prompt=False))
    form = chat_format.call_formats[0]
    start = pattern_of((form.open + form.head).replace("{name}", "find")).search(whole, whole.rindex("Hello"))
    return whole[start.start() :]


CALLS = [{"text": 'say "hi"\nto 3.10 é', "count": 7, "tags": ["a b", "12"]}, {"text": "12"}]


@pytest.mark.parametrize("count", [1, 2])
def test_a_call_as_the_template_writes_it_parses_back(chat_format, count):
    calls = CALLS[:count]
    reply = written_reply(chat_format, calls)
    if chat_format.call_formats[0].separator is None or re.search(
        r"<\|call\|>|<\|eot_id\|>", reply.rpartition("find")[0]
    ):
        calls = calls[:1]  # The template takes one call a turn.
    plan = plan_chat(chat_format, Conversation.read("Hello", tools=TOOLS), Structure())
    if plan.prompt.is_thinking:
        reply = "Hm." + chat_format.framing.thought_close + chat_format.framing.section + reply
    for pieces in ([reply], reply, *((reply[:cut], reply[cut:]) for cut in range(len(reply)))):
        parser = plan.new_parser()
        whole = join_deltas([*map(parser.feed, pieces), parser.feed("", last=True)])
        found = [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]
        assert (whole.text, found) == ("", [("find", each) for each in calls]), reply


BYTES = Vocabulary([bytes([byte]) for byte in range(256)], (), list)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_the_grammar_takes_a_call_as_its_format_writes_it(chat_format, choice):
    plan = plan_chat(chat_format, Conversation.read("Hello", tools=TOOLS, tool_choice=choice), Structure())
    lark = ReplyConstraint(plan.constraints[0].source).to_lark(BYTES.token_id, lambda constraint: None)
    framing = chat_format.framing
    thoughts = "Hm." + framing.thought_close + framing.section if plan.prompt.is_thinking else ""
    for name, is_taken in (("find", True), ("lose", choice == "auto" and not chat_format.call_formats[0].lead)):
        call = {"id": "abcdefgh0", "function": {"name": name, "arguments": CALLS[0]}}
        matcher = llguidance.LLMatcher(BYTES.tokenizer, lark, log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        reply = thoughts + chat_format.call_formats[0].write([call])
        is_whole = matcher.consume_tokens(list(reply.encode())) and matcher.is_accepting()
        assert is_whole == (is_taken and (name == "find" or not framing.text_opens)), (reply, matcher.get_error()[:300])
