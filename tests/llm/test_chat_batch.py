import pytest

from openllm import LLM, ContextLengthError, ValidationError

TOO_LONG = "word " * 600


def test_far_more_conversations_than_the_queue_holds(tiny):
    conversations = [[{"role": "user", "content": f"Number {number}"}] for number in range(30)] + ["A bare text"]
    replies = tiny.chat_batch(conversations, max_new_tokens=3)
    assert [reply.text for reply in replies] == [tiny.chat(each, max_new_tokens=3).text for each in conversations]
    assert len({reply.text for reply in replies}) > 1
    assert tiny.chat_batch([]) == []


def test_the_keywords_of_chat_hold_for_each(tiny):
    schema = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], [2]]}}}
    assert all(reply.parsed in ([1], [2]) for reply in tiny.chat_batch(["a", "b"], response_format=schema))
    tools = [{"type": "function", "function": {"name": "ring", "parameters": {"type": "object", "properties": {}}}}]
    replies = tiny.chat_batch(["a", "b"], tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert [reply.tool_calls[0].name for reply in replies] == ["ring", "ring"]


def test_a_bad_conversation_is_named_before_any_runs(tiny, monkeypatch):
    monkeypatch.setattr(tiny._loader.pipeline().backend, "submit", lambda request: pytest.fail("One ran."))
    with pytest.raises(ContextLengthError, match=r"^conversations\[20\]: The model's maximum"):
        tiny.chat_batch(["Hi"] * 20 + [TOO_LONG])
    with pytest.raises(ValidationError, match="each item is a text or a list"):
        tiny.chat_batch([{"role": "user", "content": "Hi"}])
    with pytest.raises(ValidationError, match="one choice"):
        tiny.chat_batch(["Hi"], n=2, return_exceptions=True)


def test_a_conversation_is_rendered_once(tiny, monkeypatch):
    chat_format = tiny._loader.chat_format()
    rendered, render = [], chat_format.render
    monkeypatch.setattr(chat_format, "render", lambda each: rendered.append(each) or render(each))
    assert len(tiny.chat_batch(["a", "b"], max_new_tokens=1)) == len(rendered) == 2


def test_errors_may_take_their_replies_places(tiny):
    long, good, bad = tiny.chat_batch([TOO_LONG, "Hi", [{"role": "?"}]], max_new_tokens=2, return_exceptions=True)
    assert (type(long), type(bad)) == (ContextLengthError, ValidationError)
    assert good.text == tiny.chat("Hi", max_new_tokens=2).text


def test_hooks_see_each_conversation(tiny, tiny_folder):
    class Shortening(LLM):
        def sanitize_parameters(self, prompt, **kwargs):
            return prompt[:4], kwargs, {}

    with Shortening(tiny_folder, temperature=0) as llm:
        replies = llm.chat_batch([TOO_LONG, "Hi"], max_new_tokens=2)
    assert [reply.text for reply in replies] == [tiny.chat(text, max_new_tokens=2).text for text in ("word", "Hi")]
