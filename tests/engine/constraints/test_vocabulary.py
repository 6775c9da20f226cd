import re
from contextlib import closing

import pytest
from huggingface_hub import hf_hub_download

from openllm.text.response_format import read_response_format
from openllm_core.exceptions import ValidationError
from tests.support.constraints import Speller, grammar, regex, schema
from tests.support.models import SMOLLM, checkpoint


@pytest.fixture(scope="module")
def smollm3():
    with closing(Speller(hf_hub_download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json"), "<|im_end|>")) as opened:
        yield opened


@pytest.mark.parametrize("text", ["<think>", "a</think><tool_call>b", "<|im_end|>"])
def test_an_added_token_can_be_spelt(smollm3, text):
    choice = read_response_format({"type": "choice", "choice": [text]}).constraint
    for constraint in (regex(re.escape(text)), grammar(f'start: "{text}"'), grammar(f'root ::= "{text}"'), choice):
        assert smollm3.write(constraint) == text
    assert smollm3.write(schema({"enum": [text]})) == f'"{text}"'


def test_every_token_that_a_mask_allows_is_consumed(smollm3):
    state = smollm3.compile(regex("(<think>|<code>)[ab]</think>"))
    pending, texts = [(state, [])], set()
    for state, token_ids in pending:
        for token_id in () if state.is_complete else map(int, smollm3.allowed(state)):
            pending.append((state.fork(), [*token_ids, token_id]))
            pending[-1][0].append(token_id)
        texts |= {smollm3.tokenizer.decode(token_ids)} if state.is_complete else set()
    assert texts == {f"<{tag}>{letter}</think>" for tag in ("think", "code") for letter in "ab"}


def test_a_grammar_may_still_name_an_added_token(smollm3):
    for source in ('start: <think> "a"', 'root ::= <think> "a"'):
        assert list(smollm3.allowed(smollm3.compile(grammar(source)))) == [smollm3.tokenizer.token_to_id("<think>")]


def test_fixed_text_keeps_its_usual_tokens(speller):
    state = speller.compile(regex("The sentiment is"))
    for token_id in speller.tokenizer.encode("The sentiment is").ids:
        assert list(speller.allowed(state)) == [token_id]
        state.append(token_id)


def test_a_tokenizer_may_have_more_tokens_than_its_model():
    with closing(Speller(checkpoint(SMOLLM) / "tokenizer.json", "<|im_end|>", added=["[PAD]"], num_lacking=1)) as short:
        assert short.write(regex(r"a\[PAD\]b")) == "a[PAD]b"


@pytest.mark.parametrize(("source", "cause"), [(r"ab\x04c", "byte 0x04"), ("a\\", "backslash"), ("\ud83d", "half of")])
def test_a_regex_that_cannot_be_written_is_refused(speller, source, cause):
    with pytest.raises(ValidationError, match=cause):
        speller.compile(regex(source))
