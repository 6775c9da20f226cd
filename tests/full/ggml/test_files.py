"""A GGUF file on the `ggml` backend, as the library's users meet it."""

import re
from functools import partial

import pytest
from tokenizers import Tokenizer

from openllm import LLM
from openllm.backends.ggml.tokenizer import GgmlTokenizer
from openllm_core.backend import Constraint
from openllm_core.exceptions import ModelLoadError, UnsupportedError, ValidationError
from tests.store.conftest import home, hub  # noqa: F401
from tests.support.gguf_files import PIECES, VOCAB_SIZE, write_gguf
from tests.support.models import SMOLLM, STORY_GREEDY, STORY_PROMPT, checkpoint
from tests.support.tiny import tiny_checkpoint

TEXTS = ["", " two  spaces\r\n\ttab ", "12345 😀 naïve 東京", "<|im_start|>user\nHi<|im_end|>", "a\0b", "x" * 60_000]
TEMPLATE = "{{ bos_token }}{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
on_ggml = partial(LLM, backend="ggml")


@pytest.fixture(scope="module")
def write_tiny(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("tiny"), "llama", vocab_size=VOCAB_SIZE)
    return lambda file, **metadata: write_gguf(folder, file, metadata=metadata)


def test_a_file_brings_its_tokenizer(smollm_gguf):
    with on_ggml(str(smollm_gguf), max_model_len=256, max_num_seqs=2, temperature=0) as llm:
        assert llm.backend == "ggml"
        assert llm.generate(STORY_PROMPT, max_new_tokens=12).outputs[0].text == STORY_GREEDY
        assert llm.context_length == 256
        assert 2 in llm.config["eos_token_id"]
        assert llm.model.tokenize(STORY_PROMPT.encode()) == llm.tokenize(STORY_PROMPT)
        assert llm.tokenizer.encode(STORY_PROMPT) == llm.tokenize(STORY_PROMPT)


def test_a_second_turn_finds_the_first_in_the_cache(smollm_gguf):
    with on_ggml(str(smollm_gguf), max_model_len=256, max_num_seqs=2, temperature=0, max_new_tokens=4) as llm:
        first, second = (llm.chat("Say hello.") for _ in range(2))
    assert (first.usage.cached_tokens, second.usage.cached_tokens) == (0, (first.usage.prompt_tokens - 1) // 16 * 16)
    assert first.text == second.text


def test_a_constraint_never_takes_a_special_token_for_its_text(smollm_gguf):
    with on_ggml(str(smollm_gguf), max_model_len=256, max_num_seqs=2, temperature=0) as llm:
        spelt = Constraint("regex", re.escape("<|im_start|>"))
        assert llm.generate("A", response_format=spelt, logit_bias={1: 100}).outputs[0].text == "<|im_start|>"


def test_its_tokenizer_is_the_checkpoints(smollm_gguf):
    ours, reference = GgmlTokenizer(smollm_gguf), Tokenizer.from_file(str(checkpoint(SMOLLM) / "tokenizer.json"))
    for text in TEXTS:
        token_ids = ours.encode(text, add_special_tokens=True)
        assert token_ids == reference.encode(text).ids
        assert ours.decode(token_ids, skip_special_tokens=True) == reference.decode(token_ids)
    assert b"".join(map(ours.token_bytes, [10813, 116, 243, 49152])).decode() == reference.decode([10813, 116, 243])


def test_sentencepiece_has_one_bos_and_keeps_its_spaces(write_tiny, tmp_path):
    word = 259 + PIECES.index("▁ab")
    file = write_tiny(tmp_path / "My Model.gguf", **{"tokenizer.chat_template": TEMPLATE})
    with on_ggml(str(file), logit_bias={word: 100}, max_new_tokens=2) as llm:
        assert llm.tokenize("ab") == [1, word]
        assert llm.tokenize_chat([{"role": "user", "content": "ab"}]) == [1, word, 2]
        assert llm.detokenize(llm.tokenize("ab é"), skip_special_tokens=True) == "ab é"
        assert llm.generate("a").outputs[0].text == " ab ab"
        assert llm.chat("a").text == "ab ab"
        assert (
            llm.generate("a", response_format=Constraint("regex", "ab é"), max_new_tokens=9).outputs[0].text == "ab é"
        )


def test_its_recommended_sampling_lies_below_the_users(write_tiny, tmp_path):
    file = write_tiny(tmp_path / "a.gguf", **{"general.sampling.temp": 0.5, "general.sampling.top_k": 20})
    llm = on_ggml(str(file), top_k=5)
    llm.ensure_pretrained_exists()
    assert (llm.config["temperature"], llm.config["top_k"]) == (0.5, 5)


@pytest.mark.parametrize("model_id", ["org/tiny-GGUF:F32", "org/tiny-GGUF"])
def test_a_repository_on_the_hub(write_tiny, tmp_path, hub, model_id):  # noqa: F811
    data = write_tiny(tmp_path / "a.gguf").read_bytes()
    hub.add("org/tiny-GGUF", {"tiny-F32.gguf": data, "tiny-Q4_K_M.gguf": data, "tiny-Q8_0.gguf": b"unwanted"})
    with on_ggml(model_id) as llm:
        assert len(llm.generate("a", max_new_tokens=3, ignore_eos=True).outputs[0].token_ids) == 3
        assert llm.backend == "ggml"
    assert len(hub.downloads) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"<html>",
        lambda data: data[:-1000],
        lambda data: data.replace(b"llama", b"xlama"),
    ],
    ids=["empty", "not GGUF", "cut short", "unknown architecture"],
)
def test_a_bad_file_gives_one_line(write_tiny, tmp_path, capfd, damage):
    file = write_tiny(tmp_path / "a.gguf")
    file.write_bytes(damage(file.read_bytes()))
    capfd.readouterr()
    with pytest.raises(
        ModelLoadError, match=r"^llama.cpp cannot load .*a.gguf \((?!no reason).+\)\. Download it again.*$"
    ):
        on_ggml(str(file)).load()
    assert capfd.readouterr().err == ""


def test_an_embedding_model_is_refused(write_tiny, tmp_path):
    with pytest.raises(UnsupportedError, match="only decoders"):
        on_ggml(str(write_tiny(tmp_path / "a.gguf", **{"llama.attention.causal": False}))).load()


@pytest.mark.parametrize("setting", [{"max_model_len": 513}, {"max_num_seqs": 257}], ids=str)
def test_its_limits_are_refused_by_name(write_tiny, tmp_path, setting):
    with pytest.raises(ValidationError) as caught:
        on_ggml(str(write_tiny(tmp_path / "a.gguf")), **setting).load()
    assert [caught.value.param] == list(setting)


def test_a_file_that_pt_cannot_run_comes_here_by_itself(tmp_path):
    file = write_gguf(
        tiny_checkpoint(tmp_path / "tiny", "mamba", vocab_size=VOCAB_SIZE, intermediate_size=128), tmp_path / "a.gguf"
    )
    with LLM(file, max_model_len=64, threads=1) as llm:
        assert len(llm.generate("a", max_new_tokens=3, ignore_eos=True).outputs[0].token_ids) == 3
        assert llm.backend == "ggml"
