"""The light tokenizer and our templates give what transformers gives."""

import json
import random
import shutil

import pytest
import tokenizers
import transformers

from openllm.models.families import FAMILIES, MULTIMODAL
from openllm.text.templates.chat_format import ChatFormat
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.messages import read_messages
from openllm.text.tokenizers.auto_tokenizer import TransformersTokenizer, load_transformers_tokenizer
from openllm.text.tokenizers.light import load_light_tokenizer
from openllm.text.tokenizers.tokenizer import encode_with_one_bos
from openllm_core import ModelLoadError
from tests.support.models import FLAN_T5, SMOLLM, checkpoint
from tests.support.vocabularies import BOS_TEMPLATE, byte_level_bpe, save_tokenizer, sentencepiece_bpe

FRAGMENTS = ["Once", " upon", " a", "time", " ", "  ", "\n", "\r\n", "\t", "1", "2024", " 3.14", "'s", "'S", "e\u0301"]
FRAGMENTS += ["😀", "日本", "\u2028", "<s>", "</s>", "<|im_end|>", "<|endoftext|>", "<extra>", "<tool>", "...", "{"]
MESSAGES = [
    {"role": "user", "content": "Is 1  2 {{ 3 }}?"},
    {"role": "assistant", "content": "No."},
    {"role": "user", "content": " Why? 😀"},
]
ADDED = {"content": "<tool>", "lstrip": True, "rstrip": False, "normalized": False, "special": False}


def assert_same_as_transformers(folder):
    ours, theirs = load_light_tokenizer(folder), load_transformers_tokenizer(folder, None, {})
    generator = random.Random(0)
    for text in ["", *("".join(generator.choices(FRAGMENTS, k=generator.randint(1, 12))) for _ in range(300))]:
        for special in (True, False):
            token_ids = theirs.encode(text, add_special_tokens=special)
            assert ours.encode(text, add_special_tokens=special) == token_ids, text
            decoded = theirs.decode(token_ids, skip_special_tokens=special)
            assert ours.decode(token_ids, skip_special_tokens=special) == decoded
    assert ours.special_tokens == theirs.special_tokens_map
    assert ours.special_ids == TransformersTokenizer(theirs).special_ids
    prompt = ChatFormat(ours.chat_templates, ours.special_tokens).render(Conversation(messages=read_messages(MESSAGES)))
    assert prompt == theirs.apply_chat_template(MESSAGES, tokenize=False, add_generation_prompt=True)


def test_smollm_as_published():
    assert_same_as_transformers(checkpoint(SMOLLM))


def test_smollm_keeps_the_split_at_digits_that_it_was_trained_with():
    text, folder = "Tips:\n\n1. Rest.  2. Read.", checkpoint(SMOLLM)
    trained = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids
    assert load_light_tokenizer(folder).encode(text, add_special_tokens=False) == trained
    assert load_transformers_tokenizer(folder, None, {}).encode(text) == trained


def test_smollm_as_transformers_saves_it(tmp_path):
    transformers.AutoTokenizer.from_pretrained(checkpoint(SMOLLM)).save_pretrained(tmp_path)
    shutil.copy(checkpoint(SMOLLM) / "config.json", tmp_path)
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "tokenizer_class"),
    [
        ("llama", "PreTrainedTokenizerFast"),
        ("llama", "LlamaTokenizerFast"),
        ("smollm3", "PreTrainedTokenizerFast"),
        ("qwen2", "LlamaTokenizerFast"),
        ("idefics3", "GPT2Tokenizer"),
        ("smolvlm", "GPT2Tokenizer"),
        ("qwen3", "Qwen2Tokenizer"),
        ("phi3", "GPT2Tokenizer"),
        ("granite", "GPT2Tokenizer"),
        ("granitemoe", "GPT2Tokenizer"),
        ("gpt_oss", "PreTrainedTokenizerFast"),
        ("qwen3_moe", "Qwen2Tokenizer"),
        ("ministral3", "TokenizersBackend"),
        ("mistral3", "LlamaTokenizerFast"),
        *((name, "Qwen2Tokenizer") for name in ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")),
        *((name, "Qwen3_5Tokenizer") for name in ("qwen4", "qwen4_moe", "qwen4_text", "qwen4_moe_text")),
        *((name, "PreTrainedTokenizerFast") for name in ("lfm2", "lfm2_moe", "lfm3", "nemotron_h")),
        *((name, "TokenizersBackend") for name in ("qwen3_5", "qwen3_5_text", "qwen4", "qwen4_moe_text")),
        ("granitemoehybrid", "GPT2Tokenizer"),
    ],
)
def test_byte_level_vocabularies(tmp_path, model_type, tokenizer_class):
    settings = {"eos_token": "<|im_end|>", "additional_special_tokens": ["<extra>"], "chat_template": BOS_TEMPLATE}
    published = json.loads((checkpoint(SMOLLM) / "tokenizer_config.json").read_text())
    settings["added_tokens_decoder"] = {**published["added_tokens_decoder"], "49152": ADDED}
    save_tokenizer(tmp_path, byte_level_bpe(), model_type=model_type, tokenizer_class=tokenizer_class, **settings)
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize("model_type", ["llama", "mistral", "mixtral", "phi3"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"legacy": True}, {"add_prefix_space": False}, {"add_bos_token": False}, {"split_special_tokens": True}],
    ids=str,
)
def test_sentencepiece_vocabularies(tmp_path, model_type, settings):
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": BOS_TEMPLATE, **settings}
    save_tokenizer(tmp_path, sentencepiece_bpe(), model_type=model_type, **settings)
    (tmp_path / "special_tokens_map.json").write_text(
        json.dumps({"bos_token": "<s>", "eos_token": {"content": "</s>"}})
    )
    assert_same_as_transformers(tmp_path)


@pytest.mark.parametrize(
    "model_type", ["gemma2", "gemma3", "gemma3_text", "gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"]
)
def test_gemma_vocabularies(tmp_path, model_type):
    tokenizer = sentencepiece_bpe()
    tokenizer.add_special_tokens(["<pad>", "<mask>", "<extra>"])
    settings = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": {"image_token": "<extra>"}}
    settings |= {"tokenizer_class": "GemmaTokenizer", "chat_template": BOS_TEMPLATE, "add_bos_token": True}
    assert_same_as_transformers(save_tokenizer(tmp_path, tokenizer, model_type=model_type, **settings))


def test_every_fused_family_has_a_light_tokenizer(tmp_path):
    for model_type in (*FAMILIES, *MULTIMODAL):
        save_tokenizer(tmp_path, sentencepiece_bpe(), model_type=model_type, tokenizer_class="TokenizersBackend")
        assert load_light_tokenizer(tmp_path), model_type


def test_saved_truncation_and_padding_never_apply(tmp_path):
    tokenizer = sentencepiece_bpe()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=4)
    light = load_light_tokenizer(save_tokenizer(tmp_path, tokenizer, model_type="mistral"))
    assert [len(light.encode(text, add_special_tokens=False)) for text in ("a", "a a a a a a")] == [1, 6]


def test_a_template_file_wins_and_may_come_from_notepad(tmp_path):
    save_tokenizer(tmp_path, sentencepiece_bpe(), model_type="mistral", chat_template="old")
    (tmp_path / "chat_template.jinja").write_bytes("\ufeffnew\r\nlines".encode())
    assert load_light_tokenizer(tmp_path).chat_templates == {"default": "new\nlines"}


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "gemma"},
        {"model_type": "llama", "tokenizer_class": "CodeLlamaTokenizer"},
        {"model_type": "mistral", "auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}},
    ],
)
def test_other_tokenizers_are_left_to_transformers(tmp_path, settings):
    assert load_light_tokenizer(save_tokenizer(tmp_path, sentencepiece_bpe(), **settings)) is None


def test_a_folder_with_only_a_sentencepiece_model(tmp_path):
    for name in ("config.json", "spiece.model", "tokenizer_config.json"):
        shutil.copy(checkpoint(FLAN_T5) / name, tmp_path)
    assert load_light_tokenizer(tmp_path) is None
    tokenizer = TransformersTokenizer(load_transformers_tokenizer(tmp_path, None, {}))
    assert tokenizer.encode("Hello world", add_special_tokens=True) == [8774, 296, 1]


def test_broken_or_missing_files_are_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(ModelLoadError, match="has no tokenizer"):
        load_transformers_tokenizer(tmp_path, None, {})
    (tmp_path / "config.json").write_text('{"model_type": "mistral"}')
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ModelLoadError, match=r"tokenizer\.json is not a tokenizer"):
        load_light_tokenizer(tmp_path)


def test_a_text_that_brings_its_bos_gets_no_second(vocabularies):
    tokenizer = vocabularies["byte-fallback"]
    assert [encode_with_one_bos(tokenizer, text).count(1) for text in ("a", "<s>a", "<s><s>a")] == [1, 1, 2]
