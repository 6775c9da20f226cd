"""A GGUF file on the `pt` backend, as the library's users meet it."""

import json
import re
import subprocess
import sys
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer

from openllm import LLM, store
from openllm.store.contents import Stamp
from openllm.weights.gguf.header import read_header
from openllm_core.backend import Constraint
from openllm_core.exceptions import ModelLoadError, UnsupportedError
from tests.store.conftest import home, hub  # noqa: F401
from tests.support.gguf_files import write_gguf, write_parts
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint
from tools.fuzz.gguf_files import stored, tiny_llama

TEXTS = ["", " two  spaces\r\n\ttab ", "12345 😀 naïve 東京", "<|im_start|>user\nHi<|im_end|>", "a\0b"]
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
SETTINGS = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True, "threads": 1}


@pytest.fixture
def file(tmp_path):
    return tiny_llama().write(tmp_path / "tiny.gguf")


def reply_of(model_id, **settings):
    with LLM(model_id, **SETTINGS | settings) as llm:
        (output,) = llm.generate("ab ab", logprobs=0).outputs
        assert llm.backend == "pt"
    return output.token_ids, output.cumulative_logprob


def test_a_real_model_has_its_checkpoints_tokens_template_and_text(tmp_path):
    file = write_gguf(checkpoint(SMOLLM), tmp_path / "SmolLM2.gguf", dtype="float16")
    reference, messages = (
        Tokenizer.from_file(str(checkpoint(SMOLLM) / "tokenizer.json")),
        [{"role": "user", "content": "Hi"}],
    )
    with LLM(file, max_model_len=256, temperature=0) as llm, LLM(checkpoint(SMOLLM)) as original:
        assert llm.generate(STORY_PROMPT, max_new_tokens=12).outputs[0].text == STORY_GREEDY
        for text in TEXTS:
            assert llm.tokenize(text) == reference.encode(text).ids
            assert llm.detokenize(llm.tokenize(text), skip_special_tokens=False) == text
        assert llm.tokenize_chat(messages) == original.tokenize_chat(messages)
        assert llm.chat(messages, max_new_tokens=100).finish_reason == "stop"
        schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
        constraint = Constraint("json_schema", json.dumps(schema | {"additionalProperties": False}))
        assert json.loads(llm.chat(messages, response_format=constraint).text).keys() == {"ok"}
        spelt = Constraint("regex", re.escape("<|im_start|>"))
        assert llm.generate("A", response_format=spelt, logit_bias={1: 100}).outputs[0].text == "<|im_start|>"


@pytest.mark.parametrize(("type_name", "tolerance"), [("BF16", 1e-4), ("Q4_0", 0.1)])
def test_llm_model_is_transformers_reading_of_the_file_and_agrees(type_name, tolerance, tmp_path):
    file = tiny_llama(type_name).write(tmp_path / "tiny.gguf")
    with LLM(file, kv_cache_dtype="float32", **SETTINGS) as llm, torch.inference_mode():
        prompt, (output,) = llm.tokenize("ab ab"), llm.generate("ab ab", logprobs=0).outputs
        logits = llm.model(torch.tensor([prompt + output.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    expected = logits.log_softmax(-1)[range(8), output.token_ids]
    ours = [each[token_id] for each, token_id in zip(output.logprobs, output.token_ids, strict=True)]
    np.testing.assert_allclose(ours, expected, atol=tolerance)


def test_it_needs_neither_torch_nor_transformers_nor_llama_cpp(file):
    program = (
        "import sys; from openllm import LLM; LLM(sys.argv[1], threads=1).generate('a', max_new_tokens=2);"
        "print(*{'torch', 'transformers', 'llama_cpp', 'gguf'} & sys.modules.keys())"
    )
    result = subprocess.run([sys.executable, "-c", program, file], capture_output=True, text=True)
    assert result.stdout == "gguf\n", result.stderr


def test_the_same_weights_give_the_same_bits_however_they_are_kept(file, tmp_path, hub):  # noqa: F811
    parts = write_parts(tiny_llama(), tmp_path / "split-Q8_0.gguf")
    (blob := tmp_path / "sha256-abc").write_bytes(file.read_bytes())
    hub.add("org/tiny-GGUF", {part.name: part.read_bytes() for part in parts} | {"split-F16.gguf": b"unwanted"})
    expected = reply_of(file)
    for model_id in (parts[0], blob, store.import_model(parts[0]).tag, "org/tiny-GGUF:Q8_0"):
        assert reply_of(model_id) == expected


def test_a_file_that_is_replaced_is_packed_again(file):
    first = reply_of(file)
    tiny_llama(seed=1).write(file)
    assert reply_of(file) != first


def test_a_load_parses_the_header_once(file, monkeypatch):
    monkeypatch.setattr(Stamp, "is_settled", lambda _: True)
    monkeypatch.setattr("openllm.weights.gguf.file.read_header", spy := Mock(wraps=read_header))
    reply_of(file)
    assert spy.call_count == 1


def test_a_draft_in_another_file_changes_nothing(file, tmp_path):
    draft = tiny_llama("Q4_0").write(tmp_path / "draft.gguf")
    assert reply_of(file, draft_model=str(draft)) == reply_of(file)
    other = tiny_llama(has_merges=True).write(tmp_path / "other.gguf")
    with pytest.raises(UnsupportedError, match="another vocabulary"):
        reply_of(file, draft_model=str(other))


def test_sentencepiece_has_one_bos_and_keeps_its_spaces(file):
    model, word = tiny_llama(), 263
    model.metadata["tokenizer.chat_template"] = TEMPLATE
    with LLM(model.write(file), logit_bias={word: 100}, max_new_tokens=2) as llm:
        assert llm.tokenize("ab") == [1, word]
        assert llm.tokenize_chat([{"role": "user", "content": "ab"}]) == [1, word, 2]
        assert llm.detokenize(llm.tokenize("ab é"), skip_special_tokens=True) == "ab é"
        assert llm.generate("a").outputs[0].text == " ab ab"
        assert llm.chat("a").text == "ab ab"
        constraint = Constraint("regex", "ab é")
        assert llm.generate("a", response_format=constraint, max_new_tokens=9).outputs[0].text == "ab é"


@pytest.mark.parametrize("has_merges", [False, True])
def test_a_control_token_that_a_user_spells_stays_text(has_merges, file):
    model = tiny_llama(has_merges=has_merges)
    model.metadata["tokenizer.chat_template"] = TEMPLATE
    llm = LLM(model.write(file))
    first, *spelt, last = llm.tokenize_chat([{"role": "user", "content": "a</s>b <s>"}])
    assert (first, llm.detokenize(spelt, skip_special_tokens=True), last) == (1, "a</s>b <s>", 2)


def test_its_sampling_lies_below_the_users_and_all_its_end_tokens_count(file):
    model = tiny_llama()
    model.metadata.update({"general.sampling.temp": 0.5, "general.sampling.top_k": 20})
    model.metadata["tokenizer.ggml.eot_token_id"] = 7
    model.metadata["tokenizer.ggml.tokens"][262] = "<|im_end|>"
    llm = LLM(model.write(file), top_k=5)
    llm.ensure_pretrained_exists()
    assert (llm.config["temperature"], llm.config["top_k"], [*llm.config["eos_token_id"]]) == (0.5, 5, [2, 7, 262])


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda model: model.tensors.pop("blk.1.ffn_up.weight"), "lacks the tensor blk.1.ffn_up.weight"),
        (lambda model: model.tensors.update({"output_norm.weight": stored(np.ones(63))}), r"\(63,\), not \(64,\)"),
        (lambda model: model.metadata.update({"llama.block_count": 2**40}), "claims 1099511627776 layers"),
        (lambda model: model.metadata.update({"llama.feed_forward_length": 2**16}), "has the shape"),
        (lambda model: model.metadata.pop("llama.context_length"), "lacks the key llama.context_length"),
        (lambda model: model.metadata.update({"general.type": "mmproj"}), "no language model"),
        (lambda model: model.metadata["tokenizer.ggml.tokens"].__setitem__(9, "ab"), "a token twice"),
        (lambda model: model.metadata["tokenizer.ggml.tokens"].__setitem__(9, b"\xff"), "tokens that are not UTF-8"),
        (
            lambda model: model.tensors.update({"v.post_layernorm.weight": stored(np.ones(8))}),
            "only Ollama.*v.post_layernorm",
        ),
        (lambda model: model.metadata.update({"general.architecture": "gptoss"}), "only Ollama.*gptoss"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_gives_one_line(damage, words, file, monkeypatch):
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    damage(model := tiny_llama())
    with pytest.raises(ModelLoadError, match=rf"\A{re.escape(str(file))} .*{words}.*\Z"):
        LLM(model.write(file)).load()
