"""The `pt` backend's tokenizer against llama.cpp itself, for every way of splitting text that it claims to know."""

import numpy as np
import pytest

from openllm.backends.ggml.tokenizer import GgmlTokenizer
from openllm.text.tokenizers.gguf import GgufTokenizer
from openllm.weights.gguf.header import Strings, read_header
from openllm.weights.gguf.pre_tokenizers import PRE_TOKENIZERS
from tests.support.llama_cpp_source import chat_templates, unpack_llama_cpp, vocabulary_cases
from tools.fuzz.gguf_files import Contents


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return unpack_llama_cpp(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def texts(source):
    own = ["CamelCaseHTTPServer's a/b//\n/c", "x1234567 \r\n\r\n y", "Привет, мир! नमस्ते दुनिया"]
    return [*own, *(text for text, _ in vocabulary_cases(source, "qwen35")[1]), *[*chat_templates().values()][::8]]


def assert_alike(file, texts):
    ours, theirs = GgufTokenizer(file), GgmlTokenizer(file)
    for text in texts:
        assert ours.encode(text, add_special_tokens=True) == theirs.encode(text, add_special_tokens=True), text
    our_ends, their_ends = (set(each.generation_defaults()["eos_token_id"]) for each in (ours, theirs))
    assert our_ends ^ their_ends <= {ours.token_id("</s>")}  # llama.cpp ends a reply even where that is an HTML tag.


@pytest.mark.parametrize("name", sorted(PRE_TOKENIZERS.keys() - {"gemma4"}))
def test_each_name_splits_text_alike(name, source, texts, tmp_path):
    """Llama 3's tokens join digits, cases and lines, so they show where a text was split. Few files can be had."""
    metadata = read_header(vocabulary_cases(source, "llama-bpe")[0]).metadata
    metadata = {key: [*value] if isinstance(value, Strings) else value for key, value in metadata.items()}
    metadata = {key: as_stored(value) for key, value in metadata.items()} | {"tokenizer.ggml.pre": name}
    tokens = metadata["tokenizer.ggml.tokens"]
    tokens[tokens.index("<|eot_id|>")] = "<|im_end|>"  # By the first, "default" is taken for Llama 3's.
    assert_alike(Contents(metadata, {}).write(tmp_path / "vocabulary.gguf"), texts)


@pytest.mark.parametrize("name", ["gemma-4", "llama-spm", "phi-3", "qwen35"])
def test_real_vocabularies_with_their_added_tokens(name, source, texts):
    file = vocabulary_cases(source, name)[0]
    assert_alike(
        file, [*texts, " a".join(GgufTokenizer(file).added_tokens), "\n ".join(GgufTokenizer(file).added_tokens)]
    )


def as_stored(value):
    """llama.cpp takes its numbers in 32 bits only."""
    return {int: np.uint32, float: np.float32}.get(type(value), lambda same: same)(value)
