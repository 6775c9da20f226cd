"""Fill-in-the-middle prompts, by each family's published layout."""

import random

import gguf
import pytest
import transformers

from openllm.text.infill import InfillFormat, Surroundings
from openllm.text.tokenizers.auto_tokenizer import TransformersTokenizer
from openllm.text.tokenizers.gguf import GgufTokenizer
from openllm.text.tokenizers.light import LightTokenizer
from tests.support.gguf_files import finish
from tests.support.vocabularies import byte_level_bpe, sentencepiece_bpe

QWEN = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"]
CODEGEMMA = [*QWEN[:3], "<|file_separator|>"]
STARCODER = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<fim_pad>"]
DEEPSEEK = ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", "<|EOT|>"]
SANTACODER = ["<fim-prefix>", "<fim-suffix>", "<fim-middle>", "<fim-pad>"]
GLM = ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>", "<|endoftext|>"]
FALCON = ["<|prefix|>", "<|suffix|>", "<|middle|>"]
PLAMO = ["<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>", "<|plamo:file_separator|>"]
CODESTRAL = ["[PREFIX]", "[SUFFIX]"]
FILES = (("a.py", "x = 1\n"),)


def with_tokens(backend, tokens):
    backend.add_tokens(tokens)  # Not as special ones: Qwen's and DeepSeek's are not.
    return LightTokenizer(backend, {}, {})


def spelt(tokenizer, token_ids):
    """With each control token in braces."""
    names = {token_id: f"{{{text}}}".encode() for text, token_id in tokenizer.added_tokens.items()}
    return b"".join(names.get(token_id) or tokenizer.token_bytes(token_id) for token_id in token_ids).decode()


@pytest.mark.parametrize(
    ("backend", "tokens", "files", "expected"),
    [
        (byte_level_bpe, QWEN, (), "{<|fim_prefix|>}a{<|fim_suffix|>}b{<|fim_middle|>}"),
        (
            byte_level_bpe,
            QWEN,
            FILES,
            "{<|repo_name|>}project\n{<|file_sep|>}a.py\nx = 1\n{<|file_sep|>}file\n"
            "{<|fim_prefix|>}a{<|fim_suffix|>}b{<|fim_middle|>}",
        ),
        (
            byte_level_bpe,
            CODEGEMMA,
            FILES,
            "{<|file_separator|>}a.py\nx = 1\n{<|file_separator|>}file\n"
            "{<|fim_prefix|>}a{<|fim_suffix|>}b{<|fim_middle|>}",
        ),
        (byte_level_bpe, STARCODER, (), "{<fim_prefix>}a{<fim_suffix>}b{<fim_middle>}"),
        (byte_level_bpe, SANTACODER, (), "{<fim-prefix>}a{<fim-suffix>}b{<fim-middle>}"),
        (byte_level_bpe, GLM, (), "{<|code_prefix|>}a{<|code_suffix|>}b{<|code_middle|>}"),
        (byte_level_bpe, FALCON, (), "{<|prefix|>}a{<|suffix|>}b{<|middle|>}"),
        (byte_level_bpe, PLAMO, (), "{<|plamo:fim_prefix|>}a{<|plamo:fim_suffix|>}b{<|plamo:fim_middle|>}"),
        (byte_level_bpe, DEEPSEEK, FILES, "{<｜fim▁begin｜>}# a.py\nx = 1\n\na{<｜fim▁hole｜>}b{<｜fim▁end｜>}"),
        (sentencepiece_bpe, CODESTRAL, (), "{<s>}{[SUFFIX]}b{[PREFIX]} a"),
    ],
)
def test_the_layout_and_the_ends(backend, tokens, files, expected):
    tokenizer = with_tokens(backend(), tokens)
    infill = InfillFormat.find(tokenizer)
    assert spelt(tokenizer, infill.encode("a", Surroundings("b", files))) == expected
    assert {tokenizer.added_tokens[token] for token in tokens} <= set(infill.end_ids)


@pytest.mark.parametrize(("prefix", "suffix"), [("the cat", "is here"), ("  a\n", " time\n")])
def test_code_llama_gets_the_ids_that_transformers_gives_it(tmp_path, prefix, suffix):
    sentencepiece_bpe().save(str(tmp_path / "tokenizer.json"))
    reference, own = (transformers.CodeLlamaTokenizer.from_pretrained(tmp_path, add_bos_token=True) for _ in range(2))
    reference.backend_tokenizer.pre_tokenizer = None  # As in its tokenizer.json. With one, the suffix gains a space.
    infill = InfillFormat.find(TransformersTokenizer(own))
    assert infill.encode(prefix, Surroundings(suffix)) == reference(prefix, suffix=suffix)["input_ids"]
    assert own.eot_id in infill.end_ids


@pytest.mark.parametrize(
    ("backend", "tokens"),
    [*((byte_level_bpe, tokens) for tokens in (QWEN, SANTACODER, GLM, DEEPSEEK)), (sentencepiece_bpe, CODESTRAL)],
)
def test_whatever_a_file_spells_stays_text(backend, tokens):
    tokenizer, rng = with_tokens(backend(), [*tokens, "<think>"]), random.Random(0)
    infill, controls = InfillFormat.find(tokenizer), set(tokenizer.added_tokens.values())
    parts = [*tokenizer.added_tokens, "<", "[", "|>", " ", "\n", "\r\n", "\t", "é", "😀", "the"]
    layout = infill.encode("\0", Surroundings("\1", (("\2", "\3"),)))
    for _ in range(200):
        texts = ["".join(rng.choices(parts, k=rng.randint(1, 6))) for _ in range(4)]
        token_ids = infill.encode(texts[0], Surroundings(texts[1], (tuple(texts[2:]),)))
        assert [id_ for id_ in token_ids if id_ in controls] == [id_ for id_ in layout if id_ in controls]
        assert spelt(tokenizer, token_ids) == spelt(tokenizer, layout).translate(texts + list(map(chr, range(4, 128))))


def test_most_vocabularies_have_no_such_tokens(vocabularies):
    assert [InfillFormat.find(tokenizer) for tokenizer in vocabularies.values()] == [None] * 3


def gguf_tokenizer(file, pieces, kind, **ids):
    writer, kinds = gguf.GGUFWriter(file, "llama"), gguf.TokenType
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *pieces])
    writer.add_token_types(
        [kinds.UNKNOWN, *[kinds.CONTROL] * 2, *[kinds.BYTE] * 256, kinds.NORMAL, *[kind] * len(pieces)]
    )
    for key, place in ids.items():
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", 260 + place)
    finish(writer)
    return GgufTokenizer(file)


@pytest.mark.parametrize("keys", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_a_gguf_file_may_name_its_own_tokens(tmp_path, keys):
    ids = dict(zip(keys, range(3), strict=True))
    tokenizer = gguf_tokenizer(tmp_path / "own.gguf", ["<A>", "<B>", "<C>"], gguf.TokenType.CONTROL, **ids)
    token_ids = InfillFormat.find(tokenizer).encode("a<B>", Surroundings("b"))
    assert spelt(tokenizer, token_ids) == "{<s>}{<A>} a<B>{<B>}b{<C>}"
    unused = [f"<unused{number}>" for number in range(3)]
    assert InfillFormat.find(gguf_tokenizer(tmp_path / "gemma.gguf", unused, gguf.TokenType.CONTROL, **ids)) is None


def test_a_text_does_not_merge_into_code_llamas_ordinary_tokens(tmp_path):
    pieces = ["▁<PRE>", "▁<SUF>", "▁<MID>", "▁<", "▁<M", "▁<MI", "▁<MID", *"<MID>"]
    tokenizer = gguf_tokenizer(tmp_path / "code.gguf", pieces, gguf.TokenType.NORMAL)
    assert tokenizer.encode("<MID>", add_special_tokens=False) == [262]
    token_ids = InfillFormat.find(tokenizer).encode("<MID>", Surroundings(" <MID>"))
    assert [id_ for id_ in token_ids if id_ in (260, 261, 262)] == [260, 261, 262]
