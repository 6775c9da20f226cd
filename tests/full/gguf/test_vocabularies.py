"""Token ids against those that llama.cpp's own tests expect, and against real checkpoints' tokenizers."""

import pytest
from tokenizers import Tokenizer

from openllm.text.tokenizers.gguf import GgufTokenizer
from openllm_core.exceptions import UnsupportedError
from tests.support.llama_cpp_source import chat_templates, vocabulary_cases
from tests.support.models import SMOLLM, SMOLLM3
from tools import hub

KNOWN = [
    "llama-spm",
    "phi-3",
    "gemma-4",
    "llama-bpe",
    "qwen2",
    "qwen35",
    "gpt-2",
    "mpt",
    "refact",
    "starcoder",
    "command-r",
    "deepseek-coder",
]
UNKNOWN = {"bert-bge": "of the kind 'bert'", "falcon": "manner 'falcon'", "deepseek-llm": "manner 'deepseek-llm'"}


def test_every_vocabulary_with_test_strings_has_a_case(llama_cpp_source):
    names = {
        file.name.removeprefix("ggml-vocab-").removesuffix(".gguf.inp") for file in llama_cpp_source.rglob("*.inp")
    }
    assert names == {*KNOWN, *UNKNOWN}


@pytest.mark.parametrize("name", KNOWN)
def test_ids_are_llama_cpps(name, llama_cpp_source):
    file, cases = vocabulary_cases(llama_cpp_source, name)
    tokenizer = GgufTokenizer(file)
    assert len(cases) > 40
    for text, token_ids in cases:
        assert tokenizer.encode(text, add_special_tokens=False) == token_ids, text
        assert tokenizer.decode(token_ids, skip_special_tokens=False) == text


@pytest.mark.parametrize("name", UNKNOWN)
def test_another_kind_is_left_to_llama_cpp(name, llama_cpp_source):
    with pytest.raises(UnsupportedError, match=UNKNOWN[name]):
        GgufTokenizer(vocabulary_cases(llama_cpp_source, name)[0])


@pytest.mark.parametrize("model_id", [SMOLLM, SMOLLM3])
def test_a_converted_tokenizer_is_the_checkpoints(model_id, converter, llama_cpp_source, tmp_path):
    """A file cannot say that SmolLM3 takes some words whole, none of them ASCII. llama.cpp differs there too."""
    folder = hub.download(model_id, ["*.json", "*.txt", "*.jinja"])
    converter(folder, file := tmp_path / "vocabulary.gguf", "ALL_F32", only_vocabulary=True)
    ours, reference = GgufTokenizer(file), Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = [text for text, _ in vocabulary_cases(llama_cpp_source, "qwen35")[1]]
    texts += [*chat_templates().values(), " a".join(ours.added_tokens)]
    for text in filter(str.isascii, texts):
        assert ours.encode(text, add_special_tokens=True) == reference.encode(text).ids, text
