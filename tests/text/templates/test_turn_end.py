import pytest
import tokenizers

from openllm.text.templates.template import ChatTemplate
from openllm.text.templates.turn_end import find_turn_end
from openllm.text.tokenizers.light import LightTokenizer
from tests.support.vocabularies import sentencepiece_bpe

SPECIAL = ["<|open|>", "<|end|>", "<|return|>", "<|call|>", "<|user|>", "<|assistant|>", "[e~["]
THOUGHT = "{% if m.thinking %}{{ m.thinking }}<|end|><|open|>{% endif %}"
CALL = "{% for call in m.tool_calls %}<|end|><|open|>{{ call.function.arguments }}{% endfor %}"
OPENING = "{% if add_generation_prompt %}<|assistant|>{% endif %}"


def turns(turn, end=OPENING):
    return "{% for m in messages %}" + turn + "{% endfor %}" + end


@pytest.fixture(scope="module")
def tokenizer():
    backend = sentencepiece_bpe()
    backend.add_special_tokens(SPECIAL)
    backend.add_tokens([tokenizers.AddedToken("</turn>", normalized=False)])
    backend.add_tokens([tokenizers.AddedToken("<spaced>", normalized=True)])
    return LightTokenizer(backend, {"eos_token": "</s>", "unk_token": "<unk>"}, {})


CASES = {
    "a special token": (turns("<|open|>{{ m.content }}<|end|>\n"), ["<|end|>"], []),
    "one that is no tag": (turns("{{ m.content }}[e~["), ["[e~["], []),
    "one that is added but not special": (turns("{{ m.content }}\n</turn>"), ["</turn>"], []),
    "one that the tokenizer spells out after a word": (turns("{{ m.content }}<spaced>"), [], ["<spaced>"]),
    "a tag that is no token": (turns("<|open|>{{ m.content }}<|im_end|>\n"), [], ["<|im_end|>"]),
    "the files' own": (turns("<|open|>{{ m.content }}{{ eos_token }}"), [], []),
    "the files' own, after another": (turns("{{ m.content }}<|end|>{{ eos_token }}"), [], []),
    "EOS after the last turn only": (
        turns("<|open|>{{ m.content }}<|end|>", "{{ '<|assistant|>' if add_generation_prompt else eos_token }}"),
        ["<|end|>"],
        [],
    ),
    "the next speaker's token": (turns("<|{{ m.role }}|>{{ m.content }}"), ["<|user|>"], []),
    "a reply opened unasked": (turns("<|{{ m.role }}|>{{ m.content }}", "<|assistant|>"), ["<|user|>"], []),
    "the next speaker's name": (turns("{{ m.role }}: {{ m.content }}{{ '\n\n' }}", ""), [], ["\n\nuser:"]),
    "only space": (turns("{{ m.content }} ", ""), [], []),
    "another for past turns": (
        turns(THOUGHT + "{{ m.content }}{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}"),
        ["<|return|>"],
        [],
    ),
    "one after a separator": (turns(THOUGHT + "{{ m.content }}<|end|><|return|>"), ["<|return|>"], []),
    "only what also closes thoughts": (turns(THOUGHT + "{{ m.content }}<|end|>"), [], []),
    "only what also leads to a call": (
        turns("{{ m.content }}" + CALL + "{{ '<|call|>' if m.tool_calls else '<|end|>' }}"),
        [],
        [],
    ),
    "a call in a turn of its own": (turns("{{ m.content }}" + CALL + "<|end|>"), ["<|end|>"], []),
    "a template that refuses": ("{{ raise_exception('No') }}", [], []),
}


@pytest.mark.parametrize(("source", "tokens", "stops"), CASES.values(), ids=CASES)
def test_the_template_shows_what_ends_a_turn(tokenizer, source, tokens, stops):
    end = find_turn_end(ChatTemplate(source, tokenizer.special_tokens), tokenizer, [tokenizer.token_id("</s>")])
    assert end == (tuple(map(tokenizer.token_id, tokens)), tuple(stops))
