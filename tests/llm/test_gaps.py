"""`suffix` and `other_files`, on a model that says what it is told to."""

import pytest

from openllm import LLM, ContextLengthError, UnsupportedError, ValidationError
from tests.support.puppet import INFILL, VOCABULARY, save_puppet, saying

PREFIX, SUFFIX, MIDDLE, PAD, SEPARATOR = INFILL


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_puppet(tmp_path_factory.mktemp("coder"))


@pytest.fixture(scope="module")
def coder(folder):
    with LLM(folder, max_new_tokens=4) as llm:
        yield llm


def controls(output):
    return [token for token_id in output.prompt_token_ids for token in INFILL if VOCABULARY[token] == token_id]


@pytest.mark.parametrize("end", [PAD, SEPARATOR])
def test_a_reply_ends_where_the_model_leaves_the_gap(coder, end):
    output = coder.generate(f"a {MIDDLE}", suffix="", **saying("Sure", end))
    assert (output.outputs[0].text, output.outputs[0].finish_reason) == ("Sure", "stop")
    assert (output.prompt, controls(output)) == (f"a {MIDDLE}", [PREFIX, SUFFIX, MIDDLE])
    assert end in coder("a", **saying("Sure", end))


def test_other_files_come_first_and_a_batch_shares_them(coder):
    for output in coder.generate_batch(["a", ""], suffix="b", other_files={"cat.py": "time"}):
        assert controls(output) == [SEPARATOR, SEPARATOR, PREFIX, SUFFIX, MIDDLE]
        assert "cat.py\ntime" in coder.detokenize(output.prompt_token_ids)


def test_a_hook_that_knows_no_suffix_does_not_lose_it(folder):
    class Forgetful(LLM):
        def sanitize_parameters(self, prompt, **kwargs):
            return prompt, {"max_new_tokens": 1}, {}

        def postprocess_generate(self, prompt, result, **kwargs):
            return "".join(controls(result))

    with Forgetful(folder) as llm:
        assert llm("a", suffix="b") == PREFIX + SUFFIX + MIDDLE


@pytest.mark.parametrize(
    ("prompt", "keywords", "error", "param"),
    [
        ([5], {"suffix": "b"}, ValidationError, "suffix"),
        ("a", {"suffix": 7}, ValidationError, "suffix"),
        ("a", {"other_files": {"b": "c"}}, ValidationError, "suffix"),
        ("a", {"suffix": "", "other_files": ["ab"]}, ValidationError, "other_files"),
        ("a", {"suffix": "\ud83d"}, ValidationError, "prompt"),
        ("a", {"suffix": "z" * 2000}, ContextLengthError, "prompt"),
    ],
)
def test_refusals(coder, prompt, keywords, error, param):
    with pytest.raises(error) as caught:
        coder.generate(prompt, **keywords)
    assert caught.value.param == param


def test_neither_a_chat_nor_a_model_without_the_tokens_takes_a_suffix(coder, tiny):
    with pytest.raises(ValidationError, match="suffix needs a prompt that is text"):
        coder.chat("a", suffix="b")
    with pytest.raises(UnsupportedError, match="no fill-in-the-middle tokens"):
        tiny("a", suffix="b")
