"""What a reply's grammar lets through, where markers are tokens as in a real vocabulary."""

import re
from types import SimpleNamespace

import llguidance
import pytest

from openllm.engine.constraints.matchers import Matchers
from openllm.engine.constraints.messages import Compile, ConstraintError
from openllm.engine.constraints.replies import ReplyConstraint
from openllm.engine.constraints.vocabulary import Vocabulary
from openllm.text.chat_plan import plan_chat
from openllm.text.replies.formats import CALL_FORMATS, GEMMA, GLM, HERMES, LLAMA, PYTHON, QWEN
from openllm.text.response_format import Structure, read_response_format
from openllm.text.templates.chat_format import ChatFormat
from openllm.text.templates.conversation import Conversation

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "｜DSML｜"]
IDS = {marker: 256 + rank for rank, marker in enumerate(MARKERS)}
VOCABULARY = Vocabulary([*(bytes([byte]) for byte in range(256)), *map(str.encode, MARKERS)], IDS.values(), list)
TOKENIZER = SimpleNamespace(added_tokens=IDS, special_ids=frozenset([IDS["<|python_tag|>"]]))
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}"
FORMS = [form for group in CALL_FORMATS for form in group]
DSML = next(form for form in FORMS if "DSML" in form.head)
R1 = next(form for form in FORMS if "function<｜tool▁sep｜>" in form.head)


def tool(name, city, **fields):
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


STRICT, LOOSE = tool("pin", {"enum": ["Oslo"]}, strict=True), tool("find", {"type": "string"})


@pytest.fixture
def plan_for(monkeypatch):
    def plan(form, messages="Hi", structure=None, **options):
        groups = sorted((group for group in CALL_FORMATS if form in group), key=lambda group: group.index(form))
        monkeypatch.setattr(ChatFormat, "call_formats", tuple(dict.fromkeys([form, *groups[0]])))
        chat_format = ChatFormat({"default": TEMPLATE}, {}, TOKENIZER)
        return plan_chat(chat_format, Conversation.read(messages, **options), structure or Structure())

    return plan


def call(form, name, city):
    return form.write([{"id": "a", "function": {"name": name, "arguments": {"city": city}}}])


def takes(plan, reply):
    lark = ReplyConstraint(plan.constraints[0].source).to_lark(VOCABULARY.token_id, lambda constraint: None)
    matcher = llguidance.LLMatcher(VOCABULARY.tokenizer, lark, log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    pieces = re.split(f"({'|'.join(map(re.escape, MARKERS))})", reply)
    token_ids = [id_ for piece in pieces for id_ in ([IDS[piece]] if piece in IDS else piece.encode())]
    return matcher.consume_tokens(token_ids) and matcher.is_accepting()


def calls_in(plan, reply):
    return [each.arguments for each in plan.new_parser().feed(reply, last=True).tool_calls]


@pytest.mark.parametrize("start", ["", "\n\n", "<|python_tag|>"])
def test_strict_holds_for_a_call_that_no_marker_announces(plan_for, start):
    plan = plan_for(LLAMA, tools=[STRICT])
    assert takes(plan, start.strip("\n") + call(LLAMA, "pin", "Oslo"))
    assert not takes(plan, start + call(LLAMA, "pin", "Paris"))
    assert takes(plan, '{"name": "Ada"} is JSON.')


@pytest.mark.parametrize("form", [QWEN, GLM, GEMMA, PYTHON, R1], ids=lambda form: form.head)
def test_beside_a_strict_tool_any_other_is_called_in_the_models_own_format(plan_for, form):
    plan = plan_for(form, tools=[STRICT, LOOSE])
    assert takes(plan, call(form, "find", "Paris"))
    assert not takes(plan, call(form, "pin", "Paris"))


@pytest.mark.parametrize(("form", "tools"), [(HERMES, [LOOSE]), (HERMES, [STRICT]), (QWEN, [LOOSE])])
def test_thoughts_may_mention_the_marker_of_a_call(plan_for, form, tools):
    assert takes(plan_for(form, tools=tools), "<think>I could use <tool_call> tags.</think>No.")


@pytest.mark.parametrize(
    "options", [{}, {"tool_choice": "required"}, {"chat_template_kwargs": {"thinking_budget": 500}}], ids=str
)
def test_a_call_within_the_thoughts_does_not_get_around_strict(plan_for, options):
    plan = plan_for(QWEN, tools=[STRICT], **options)
    reply = f"<think>Hm.{call(QWEN, 'pin', 'Paris')}</think>{call(QWEN, 'pin', 'Oslo')}"
    assert not takes(plan, reply) or calls_in(plan, reply) == ['{"city": "Oslo"}']


@pytest.mark.parametrize("tools", [[STRICT], [tool("pin", {})]])
def test_a_call_may_still_end_free_thoughts(plan_for, tools):
    plan, reply = plan_for(QWEN, tools=tools), f"<think>Hm.{call(QWEN, 'pin', 'Oslo')}"
    assert takes(plan, reply)
    assert calls_in(plan, reply) == ['{"city": "Oslo"}']


@pytest.mark.parametrize("options", [{}, {"tool_choice": "required"}], ids=str)
def test_prose_after_a_call_ends_the_reply_and_forces_no_second_call(plan_for, options):
    plan, first = plan_for(HERMES, tools=[STRICT], **options), call(HERMES, "pin", "Oslo")
    assert takes(plan, f"{first}\n\nThe")
    parser = plan.new_parser()
    assert parser.feed(f"{first}\n\nThe").text == ""
    assert parser.is_over
    assert not takes(plan, f"{first}\n{call(HERMES, 'pin', 'Paris')}")


def test_the_bracket_before_a_markers_token_is_ordinary_text(plan_for):
    plan = plan_for(DSML, "<｜DSML｜invoke", tools=[STRICT, LOOSE])
    assert plan.prompt.cuts
    assert takes(plan, "As 1 < 2, " + call(DSML, "find", "<b>Oslo</b>"))
    assert not takes(plan, call(DSML, "pin", "Paris"))


BEGUN = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": '{"a'}]
ANY_OBJECT = read_response_format({"type": "json_object"})


def test_only_a_follower_such_as_vllm_refuses_json_that_is_begun(plan_for):
    [constraint] = plan_for(HERMES, BEGUN, ANY_OBJECT, continue_final_message=True).constraints
    assert Matchers(VOCABULARY, Compile(constraint, 1, is_follower=False)).compile().position.mask
    with pytest.raises(ConstraintError, match="cannot go on within JSON"):
        Matchers(VOCABULARY, Compile(constraint, 1, is_follower=True)).compile()


def test_a_forced_call_does_not_continue_the_json_of_an_answer(plan_for):
    options = {"tools": [LOOSE], "tool_choice": "required", "continue_final_message": True}
    plan = plan_for(HERMES, BEGUN, ANY_OBJECT, **options)
    assert Matchers(VOCABULARY, Compile(plan.constraints[0], 1, is_follower=False)).compile().position.mask
    assert takes(plan, call(HERMES, "find", "Oslo"))
