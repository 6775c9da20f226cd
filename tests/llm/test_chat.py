import asyncio
import json
import re
from typing import Literal

import pydantic
import pytest
import tokenizers

from openllm import LLM, Constraint, GenerationError, ValidationError
from openllm.llm.streams import join_deltas
from tests.support.library import forcing
from tests.support.tiny import tiny_checkpoint
from tests.support.vocabularies import BOS_TEMPLATE, save_tokenizer, sentencepiece_bpe


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Paris"]


class Query(pydantic.BaseModel):
    place: Place
    metric: bool


def tool(name, parameters=None, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


TOOLS = [tool("weather", Query.model_json_schema()), tool("clock")]
WEATHER = {"type": "function", "function": {"name": "weather"}}


def test_streamed_and_plain_agree(smollm):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    plain = smollm.chat(messages)
    streamed = join_deltas(list(smollm.chat_iterator(messages)))
    assert "Paris" in plain.text
    assert (streamed.text, streamed.finish_reason, streamed.token_ids) == (plain.text, "stop", plain.token_ids)
    num_prompt_tokens = len(smollm.tokenizer.apply_chat_template(messages, add_generation_prompt=True).input_ids)
    for usage in (plain.usage, streamed.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (num_prompt_tokens, len(plain.token_ids))
    assert streamed.usage.cached_tokens > 0


def test_without_a_limit_a_reply_uses_the_room_left(tiny):
    reply = tiny.chat("word " * 470, suppress_tokens=[2])
    assert (reply.finish_reason, reply.usage.total_tokens) == ("length", 512)


def test_several_choices_need_a_stream(tiny):
    with pytest.raises(ValidationError, match="one choice"):
        tiny.chat("Hi", n=2)

    async def choices():
        return await (await tiny.open_chat("Hi", n=2, temperature=1, max_new_tokens=3)).collect()

    assert [(reply.index, reply.usage.completion_tokens) for reply in asyncio.run(choices())] == [(0, 6), (1, 6)]


def test_a_pydantic_class_gives_an_instance_unless_the_reply_is_cut(tiny):
    reply = tiny.chat("Hi", response_format=Query, temperature=1, seed=0)
    assert (reply.parsed, reply.finish_reason) == (Query.model_validate_json(reply.text), "stop")
    cut = tiny.chat("Hi", response_format=Query, max_new_tokens=2)
    assert (cut.parsed, cut.finish_reason) == (None, "length")


def test_a_validator_that_the_schema_cannot_express_is_reported(tiny):
    class Nowhere(Place):
        @pydantic.field_validator("city")
        @classmethod
        def refuse(cls, city):
            raise ValueError("closed today")

    with pytest.raises(GenerationError, match="closed today"):
        tiny.chat("Hi", response_format=Nowhere)


@pytest.mark.parametrize(
    ("response_format", "pattern"),
    [
        ({"type": "regex", "regex": r"[0-9]{3}-[a-c]"}, r"[0-9]{3}-[a-c]"),
        ({"type": "choice", "choice": ["a.b (c) #1", "x|y & <é>"]}, r"a\.b \(c\) #1|x\|y & <é>"),
        ({"type": "grammar", "grammar": 'start: "yes" | "no"'}, "yes|no"),
        ({"type": "grammar", "grammar": 'root ::= "yes" | "no"'}, "yes|no"),
        ({"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "boolean"}}}, "true|false"),
        (Constraint("regex", " a"), " a"),
    ],
)
def test_each_kind_of_format_holds(tiny, response_format, pattern):
    for seed in range(3):
        settings = {"response_format": response_format, "temperature": 1, "seed": seed}
        assert re.fullmatch(pattern, tiny.chat("Hi", **settings).text)
        assert re.fullmatch(pattern, tiny("Hi", **settings))


def test_json_object(smollm):
    reply = smollm.chat("Give France's capital as JSON.", response_format={"type": "json_object"}, max_new_tokens=80)
    assert reply.parsed == json.loads(reply.text)
    assert isinstance(reply.parsed, dict)


def test_a_schema_that_cannot_be_enforced_is_refused(tiny):
    schema = {"type": "object", "properties": {"a": {"type": "string", "pattern": "("}}}
    with pytest.raises(ValidationError, match="cannot be enforced"):
        tiny.chat("Hi", response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    with pytest.raises(ValidationError, match="'bad' cannot be enforced") as refusal:
        tiny.chat("Hi", tools=[*TOOLS, tool("bad", schema, strict=True)])
    assert refusal.value.param == "tools"


def test_a_default_stop_does_not_cut_a_structured_answer(tiny_folder):
    assert isinstance(LLM(tiny_folder, stop='"').chat("Hi", response_format=Place).parsed, Place)


def test_a_named_call_and_its_result_with_a_template_that_knows_no_tools(smollm):
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    reply = smollm.chat(messages, tools=TOOLS, tool_choice=WEATHER)
    [call] = reply.tool_calls
    assert (reply.text, reply.finish_reason, call.name) == ("", "tool_calls", "weather")
    assert Query.model_validate_json(call.arguments).model_dump() == json.loads(call.arguments)

    function = {"name": call.name, "arguments": call.arguments}
    messages.append({"role": "assistant", "content": None, "tool_calls": [{"id": call.id, "function": function}]})
    messages.append({"role": "tool", "tool_call_id": call.id, "content": "Hail, 3 degrees"})
    answer = smollm.chat(messages, tools=TOOLS, max_new_tokens=4)
    assert "Hail, 3 degrees" in smollm.render_chat(messages, tools=TOOLS)
    assert answer.usage.prompt_tokens == len(smollm.tokenize_chat(messages, tools=TOOLS))


@pytest.mark.parametrize("parallel", [True, False])
def test_required_calls_stream_with_rising_indices_and_stable_ids(tiny, parallel):
    counts = set()
    for seed in range(8):
        settings = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": parallel}
        deltas = list(tiny.chat_iterator("Hi", **settings, temperature=1, seed=seed))
        reply = join_deltas(deltas)
        labels = [(piece.index, piece.id) for delta in deltas for piece in delta.tool_calls]
        assert labels == sorted(labels)
        assert len(set(labels)) == len(reply.tool_calls)
        if reply.finish_reason == "tool_calls":
            counts.add(len(reply.tool_calls))
            for call in reply.tool_calls:
                assert call.arguments == "{}" if call.name == "clock" else Query.model_validate_json(call.arguments)
    assert (min(counts), max(counts) > 1) == (1, parallel)


def test_with_tools_and_a_format_the_reply_is_a_call_or_an_answer(tiny):
    settings = {"tools": TOOLS[1:], "response_format": Query, "temperature": 2, "parallel_tool_calls": False}
    replies = [tiny.chat("Hi", **settings, seed=seed) for seed in range(20)]
    outcomes = {(reply.finish_reason, type(reply.parsed), bool(reply.tool_calls)) for reply in replies}
    assert outcomes - {("length", type(None), True)} == {("stop", Query, False), ("tool_calls", type(None), True)}


@pytest.fixture(scope="module")
def mistral_folder(tmp_path_factory):
    """Its tokenizer and its template both add BOS, and the markers of its calls and thoughts are special tokens."""
    folder, tokenizer = tmp_path_factory.mktemp("mistral"), sentencepiece_bpe()
    tokenizer.add_special_tokens(["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"])
    tokenizer.add_tokens(["clock", "{}"])
    template = BOS_TEMPLATE + "{% for tool in tools %}{{ tool.function.description }}{% endfor %}"
    template += "{# [TOOL_CALLS] [/THINK] #}"
    save_tokenizer(folder, tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template)
    return tiny_checkpoint(folder, "mistral", vocab_size=tokenizer.get_vocab_size())


def test_every_entry_point_sees_one_bos(mistral_folder):
    with LLM(mistral_folder, max_new_tokens=1) as llm:
        token_ids, rendered = llm.tokenize_chat("Once"), llm.render_chat("Once")
        assert (token_ids[0], token_ids.count(1)) == (1, 1)
        assert llm.tokenize(rendered) == llm.generate(rendered).prompt_token_ids == token_ids
        assert llm.chat("Once").usage.prompt_tokens == len(token_ids)


def test_markers_that_are_special_tokens_reach_the_parsers(mistral_folder):
    with LLM(mistral_folder) as llm:

        def reply_of(*tokens):
            token_ids = llm.tokenizer.convert_tokens_to_ids(list(tokens))
            return llm.chat("Once", tools=TOOLS, **forcing(*token_ids))

        [call] = reply_of("[TOOL_CALLS]", "clock", "[ARGS]", "{}").tool_calls
        assert (call.name, call.arguments) == ("clock", "{}")
        reply = reply_of("[THINK]", "▁cat", "[/THINK]", "▁here")
        assert (reply.reasoning, reply.text) == ("cat", "here")


def test_a_model_without_a_template_stops_before_the_users_next_turn(tmp_path):
    tokenizer = sentencepiece_bpe()
    tokenizer.add_tokens([tokenizers.AddedToken("\nUser:", normalized=False)])
    folder = tiny_checkpoint(save_tokenizer(tmp_path, tokenizer), "mistral", vocab_size=tokenizer.get_vocab_size())
    with LLM(folder) as llm:
        reply = llm.chat("Once", **forcing(*map(tokenizer.token_to_id, ["▁cat", "\nUser:", "▁here"])))
        assert (reply.text, reply.finish_reason, reply.stop_reason) == ("cat", "stop", None)
        assert llm.detokenize(llm.tokenize_chat("Once")) == "<s> User: Once\nAssistant:"


def test_a_template_from_a_file(tiny_folder, tmp_path):
    (tmp_path / "own.jinja").write_bytes(
        "\ufeff{{ greeting }}\r\n{% for m in messages %}{{ m.content }}{% endfor %}\r\n \r\n\r\n".encode()
    )
    llm = LLM(tiny_folder, chat_template=str(tmp_path / "own.jinja"))
    assert llm.render_chat("{{ 1 }}", chat_template_kwargs={"greeting": "Hi"}) == "Hi\n{{ 1 }}"
    (tmp_path / "blank.jinja").write_text("\n")
    for name in ("missing.jinja", "blank.jinja"):
        with pytest.raises(ValidationError, match=name):
            LLM(tiny_folder, chat_template=str(tmp_path / name)).load()
