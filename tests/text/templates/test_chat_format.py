import json
import re

import pytest
import transformers

from openllm.text.chat_plan import plan_chat
from openllm.text.replies.formats import GLM, GRANITE, HERMES, LLAMA, MISTRAL
from openllm.text.response_format import Structure, read_response_format
from openllm.text.templates.chat_format import ChatFormat
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.tools import plan_tool_use
from openllm_core import UnsupportedError, ValidationError
from tests.support.models import SMOLLM, checkpoint

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}"
WITH_TOOLS = """\
{% if tools %}
  {% for tool in tools %}{{ tool | tojson }}{% if loop.index > 5 %}{% break %}{% endif %}{% endfor %}
{% endif %}
{% for m in messages %}
  <{{ m.role }}>{% generation %}{{ m.reasoning_content }}{{ m.content }}{% endgeneration %}
  {% for call in m.tool_calls %}<tool_call>{{ call.function | tojson(indent=1) }}</tool_call>{% endfor %}
  {{- eos_token }}
{% endfor %}
{{ strftime_now("%%") }}{{ mood }}{% if add_generation_prompt %}<assistant>{% endif %}"""
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "<é>", "parameters": {"type": "object"}}}]
RESULTS = "\n".join(
    f'<tool_response>\n{{"name": "weather", "content": "{text}"}}\n</tool_response>' for text in ("Rain", "Cold")
)


def history(arguments):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "content": None, "reasoning": "Ask.", "tool_calls": [call, call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
        {"role": "tool", "tool_call_id": "call_1", "content": "Cold"},
    ]


def render(template, messages, tools=None, *, opens=None, continues=None, variables=None):
    chat_format = ChatFormat(
        {"default": template} if isinstance(template, str) else template, {"eos_token": "<|im_end|>"}
    )
    options = {"add_generation_prompt": opens, "continue_final_message": continues, "chat_template_kwargs": variables}
    return chat_format.render(Conversation.read(messages, tools=tools, **options))


def plan(template, tool_choice=None, structure=None):
    conversation = Conversation.read("Hi", tools=TOOLS, tool_choice=tool_choice)
    return plan_chat(ChatFormat({"default": template}, {}), conversation, structure or Structure())


def test_a_template_with_tools_renders_as_in_transformers():
    theirs = transformers.AutoTokenizer.from_pretrained(checkpoint(SMOLLM))
    options = {"chat_template": WITH_TOOLS, "tokenize": False}
    expected = theirs.apply_chat_template(
        history({"city": "Ø"}), TOOLS, add_generation_prompt=True, mood="!", **options
    )
    assert render(WITH_TOOLS, history('{"city": "Ø"}'), TOOLS, variables={"mood": "!"}) == expected
    unfinished = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Well, "}]
    expected = theirs.apply_chat_template(unfinished, continue_final_message=True, **options)
    assert render(WITH_TOOLS, unfinished, continues=True) == expected


def test_a_template_that_knows_no_tools_is_told_of_them_and_of_their_results():
    system, rest = render(TURNS, history('{"city": "Oslo"}'), TOOLS).split("</>", 1)
    assert system.startswith("<system>")
    assert json.dumps(TOOLS[0]["function"], ensure_ascii=False) in system
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert rest == f"<user>Oslo?</><assistant>{call}\n{call}</><user>{RESULTS}</>"


def test_results_that_a_template_writes_as_the_users_words_are_marked_and_named():
    template = "{{ tools }}{# <tool_call> #}" + TURNS.replace("m.role", "m.role.replace('tool', 'user')")
    assert render(template, history("{}"), TOOLS).endswith(f"</tool_call></><user>{RESULTS}</>")


def test_the_template_for_tools_is_used_only_with_tools():
    templates = {"default": TURNS, "tool_use": WITH_TOOLS}
    assert render(templates, "Hi") == "<user>Hi</>"
    assert render(templates, "Hi", TOOLS) == render(WITH_TOOLS, "Hi", TOOLS)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (WITH_TOOLS, HERMES),
        ("{{ tools }}<|start_header_id|>ipython", LLAMA),
        ("{{ tools }}[TOOL_CALLS]", MISTRAL[0]),
        ("{{ tools }}<tool_call><arg_key>", GLM),
        ("{{ tools }}<|tool_call|>", GRANITE),
        ("", HERMES),
    ],
)
def test_the_template_shows_the_format(template, expected):
    assert ChatFormat({"default": template + TURNS}, {}).call_formats[0] is expected


def test_a_template_gets_call_ids_that_it_takes():
    check = "{% if call.id | length != 9 %}{{ raise_exception('Bad id') }}{% endif %}"
    template = WITH_TOOLS.replace("<tool_call>", check + "#{{ call.id }}<tool_call>")
    prompt = render(template.replace("<{{ m.role }}>", "#{{ m.tool_call_id }}"), history("{}"), TOOLS)
    ids = re.findall("#([a-z0-9]{9})", prompt)
    assert (len(ids), len(set(ids))) == (4, 1)


def test_calls_that_a_template_leaves_out_are_written_in_the_models_format():
    prompt = render("{{ tools }}{# <|tool_call|> #}" + TURNS, history('{"city": "Oslo"}'), TOOLS)
    call = '{"name": "weather", "arguments": {"city": "Oslo"}}'
    assert prompt.endswith(f"<assistant><|tool_call|>[{call}, {call}]</><tool>Rain</><tool>Cold</>")


@pytest.mark.parametrize("parameters", [{}, {"properties": None}, {"properties": []}], ids=str)
def test_a_template_that_insists_on_properties_still_lists_the_tool(parameters):
    listing = "{% for t in tools or [] %}{{ t.function.description }}{{ t.function.parameters.properties.items() }}"
    tools = [{"type": "function", "function": {"name": "f", "description": "Rings.", "parameters": parameters}}]
    assert render(listing + "{% endfor %}{# <tool_call> #}" + TURNS, "Hi", tools).startswith("Rings.")


def test_a_strict_template_gets_turns_that_alternate_and_all_of_their_text():
    strict = (
        "{% for m in messages %}{% if (m.role == 'user') != (loop.index is odd) %}{{ 1 / 0 }}{% endif %}{% endfor %}"
    )
    turns = [("assistant", "Hello."), ("user", "a"), ("user", "b"), ("system", "c"), ("assistant", "d")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert render(strict + TURNS, messages) == "<user>...</><assistant>Hello.</><user>a\n\nb\n\nc</><assistant>d</>"


@pytest.mark.parametrize(
    ("asked", "given"), [("minimal", "low"), ("medium", "high"), ("high", "high"), ("max", "high")]
)
def test_a_template_gets_the_nearest_effort_that_it_knows(asked, given):
    template = "{% if reasoning_effort | default('low') not in ['low', 'high'] %}{{ 1 / 0 }}{% endif %}"
    prompt = render(template + "{{ reasoning_effort }}" + TURNS, "Hi", variables={"reasoning_effort": asked})
    assert prompt == f"{given}<user>Hi</>"


def test_a_system_message_survives_a_template_without_that_role():
    strict = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}" + TURNS
    messages = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert render(strict, messages) == "<user>Be brief.\n\nHi</>"


def test_without_a_template_the_prompt_is_the_familys_or_a_transcript():
    messages = [
        {"role": "user", "content": "{a}"},
        {"role": "assistant", "content": "b"},
        {"role": "user", "content": "c"},
    ]
    assert render({}, messages) == "User: {a}\nAssistant: b\nUser: c\nAssistant:"
    family = ChatFormat.for_instructions("{system_message}\nQ: {instruction}\nA:", "Be kind.")
    assert family.render(Conversation.read(messages)) == "Be kind.\nQ: {a}\nA:b\n\nQ: c\nA:"


def test_tool_choice_none_hides_the_tools():
    assert plan(TURNS, "none").prompt == "<user>Hi</>"


@pytest.mark.parametrize("last", [{"content": "<think>So"}, {"content": "", "reasoning_content": "So"}])
def test_a_message_that_ends_within_its_thoughts_is_continued_there(last):
    template = TURNS + "{# </think> #}{% if add_generation_prompt %}<assistant><think></think>{% endif %}"
    prompt = render(template, [{"role": "user", "content": "Hi"}, {"role": "assistant", **last}], continues=True)
    assert (prompt, prompt.is_thinking) == ("<user>Hi</><assistant><think>So", True)


@pytest.mark.parametrize("template", ["{{ messages.append(1) }}", "{{ messages.__class__.__mro__ }}"])
def test_templates_run_in_a_sandbox(template):
    with pytest.raises(ValidationError, match="unsafe"):
        render(template, "Hi")


@pytest.mark.parametrize(
    ("bad", "param"),
    [
        (lambda: render("{% if %}", "Hi"), "chat_template"),
        (lambda: render("{{ raise_exception('Roles must alternate') }}", "Hi"), "messages"),
        (lambda: render(TURNS, []), "messages"),
        (lambda: render(TURNS, ["Hi"]), "messages"),
        (lambda: render(TURNS, [{"role": "robot", "content": "Hi"}]), "messages"),
        (lambda: render(TURNS, [{"role": "user"}]), "messages"),
        (lambda: render(TURNS, [{"role": "user", "content": [{"type": "text"}]}]), "messages"),
        (lambda: render(TURNS, [{"role": "assistant", "tool_calls": [{}]}]), "messages"),
        (lambda: render(TURNS, "Hi", TOOLS * 2), "tools"),
        (lambda: render(TURNS, "Hi", [{"name": "weather"}]), "tools"),
        (lambda: render(TURNS, "Hi", opens=True, continues=True), "continue_final_message"),
        (lambda: render(TURNS, "Hi", variables={"messages": []}), "chat_template_kwargs"),
        (lambda: plan(TURNS, "always"), "tool_choice"),
        (lambda: plan(TURNS, {"type": "function", "function": {"name": "wether"}}), "tool_choice"),
        (lambda: plan_tool_use([], "required", None), "tool_choice"),
        (lambda: read_response_format({"type": "yaml"}), "response_format"),
        (lambda: read_response_format({"type": "choice", "choice": []}), "response_format"),
        (lambda: read_response_format(int), "response_format"),
    ],
)
def test_bad_input_names_its_field(bad, param):
    with pytest.raises(ValidationError) as refusal:
        bad()
    assert refusal.value.param == param


def test_text_parts_equal_the_string_and_a_sound_is_refused():
    parts = [{"type": "text", "text": "Hi "}, {"type": "text", "text": "there"}]
    assert render(TURNS, [{"role": "user", "content": parts}]) == render(TURNS, "Hi there")
    with pytest.raises(UnsupportedError, match="input_audio"):
        render(TURNS, [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": ""}}]}])
