"""A tiny random model that thinks and calls tools on cue, as no model small enough for tests does by itself."""

import json

import tokenizers

from tests.support.tiny import tiny_checkpoint
from tests.support.vocabularies import save_tokenizer, sentencepiece_bpe

CONTEXT_LENGTH = 1024
TEMPLATE = """\
{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}\
{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}{% endfor %}\
{% if add_generation_prompt %}[assistant]{% if enable_thinking is false %}[quick]{% endif %}\
{{ reasoning_effort }}{{ thinking_budget }}{% endif %}{# <tool_call> </think> #}"""

THOUGHT = ["<think>", "Hmm", "</think>"]
WEATHER_CALL = ['<tool_call>{"name":"weather","arguments":{"days":2,"city":"Os', 'lo"}}</tool_call>']
CLOCK_CALL = ['<tool_call>{"name":"clock","arguments":{}}</tool_call>\n']
"""Without the line break, a grammar would take it for a control token."""
BROKEN_CALL = ['<tool_call>{"name":"clock","arguments":[7]}</tool_call>']
PATCH_CALL = ['<tool_call>{"name":"patch","arguments":{"input":"a\\n', '\\"b\\""}}</tool_call>']
SEARCH_CALL = ['<tool_call>{"name":"tool_search","arguments":{"city":"Oslo"}}</tool_call>']
END = "</s>"
INFILL = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|file_sep|>"]
LINES = ["one\n", "  two\n", " three\n"]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}


def _tokenizer():
    tokenizer = sentencepiece_bpe()
    words = [*THOUGHT, *WEATHER_CALL, *CLOCK_CALL, *BROKEN_CALL, "Sure", "!?", *PATCH_CALL, *SEARCH_CALL]
    words += [*INFILL, *LINES]
    tokenizer.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in words])
    return tokenizer


VOCABULARY = _tokenizer().get_vocab()


def save_puppet(folder):
    save_tokenizer(folder, _tokenizer(), bos_token="<s>", eos_token=END, chat_template=TEMPLATE)
    sizes = {"vocab_size": len(VOCABULARY), "max_position_embeddings": CONTEXT_LENGTH}
    return tiny_checkpoint(folder, "llama", dtype="bfloat16", **sizes)


def saying(*tokens):
    """Request fields under which it writes these tokens in this order, if they are not in its prompt."""
    bias = {VOCABULARY[token]: 100 - 11 * rank for rank, token in enumerate(tokens)}
    return {"logit_bias": bias, "no_repeat_ngram_size": 1, "temperature": 0}


def failing_after(*tokens):
    """Request fields under which it writes these tokens, and then has none left that it may write."""
    return saying(*tokens) | {
        "suppress_tokens": [number for token, number in VOCABULARY.items() if token not in tokens]
    }


def named_events(response):
    """The JSON of each event of a stream whose events are named for their `type`."""
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    *blocks, rest = [block for block in response.text.split("\n\n") if not block.startswith(":")]
    assert rest == ""
    events = [json.loads(block.partition("\ndata: ")[2]) for block in blocks]
    assert [block.partition("\n")[0] for block in blocks] == [f"event: {event['type']}" for event in events]
    return events
