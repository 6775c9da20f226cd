"""A fine-tune stops where its template ends a turn, though its files name only the base model's end token."""

import json
import shutil

import pytest

from openllm import LLM
from tests.support.library import forcing
from tests.support.models import SMOLLM, checkpoint
from tests.support.tiny import tiny_adapter, tiny_checkpoint
from tests.support.vocabularies import save_tokenizer, sentencepiece_bpe

TOKENIZER = sentencepiece_bpe()
TOKENIZER.add_special_tokens(["<|im_end|>", "<end_of_turn>"])


def ending_with(end):
    return "{% for m in messages %}[{{ m.role }}]{{ m.content }}" + end + "{% endfor %}"


def saying(*tokens):
    return forcing(*map(TOKENIZER.token_to_id, tokens))


def outcome(reply):
    return reply.text, reply.finish_reason


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    save_tokenizer(folder, TOKENIZER, eos_token="</s>", chat_template=ending_with("{{ '<|im_end|>' if loop.index0 }}"))
    return tiny_checkpoint(folder, "mistral", vocab_size=TOKENIZER.get_vocab_size())


def test_a_real_model_whose_files_name_the_base_models_end(tmp_path):
    for file in checkpoint(SMOLLM).iterdir():
        (tmp_path / file.name).symlink_to(file)
    base = {"eos_token_id": 0, "eos_token": "<|endoftext|>"}
    for name in ("config.json", "generation_config.json", "tokenizer_config.json", "special_tokens_map.json"):
        settings = json.loads((tmp_path / name).read_text())
        (tmp_path / name).unlink()
        (tmp_path / name).write_text(json.dumps({key: base.get(key, value) for key, value in settings.items()}))
    with LLM(tmp_path, temperature=0, max_new_tokens=40, threads=1) as llm:
        for response_format in (None, {"type": "regex", "regex": "[A-Za-z .]+"}):
            reply = llm.chat("What is the capital of France?", response_format=response_format)
            assert outcome(reply) == ("The capital of France is Paris.", "stop")


def test_the_templates_end_holds_until_a_request_names_its_own(folder):
    script = saying("▁cat", "<|im_end|>", "▁here")
    with LLM(folder, threads=1) as llm:
        assert outcome(llm.chat("Once", **script)) == ("cat", "stop")
        assert outcome(llm.chat("Once", **saying("▁cat", "</s>", "▁here"))) == ("cat", "stop")
        assert outcome(llm.generate("Once", **script).outputs[0]) == (" cat", "stop")
        sent_back = llm.config.generation_config.eos_token_id
        assert outcome(llm.chat("Once", eos_token_id=sent_back, **script)) == ("cat", "stop")
        for other in ({"eos_token_id": [0]}, {"ignore_eos": True}):
            assert outcome(llm.chat("Once", **other, **script)) == ("cat here", "length")


def test_a_given_template_and_an_adapters_have_ends_of_their_own(folder, tmp_path):
    adapter = tiny_adapter(tmp_path / "adapter", folder)
    (adapter / "chat_template.jinja").write_text(ending_with("{{ '<end_of_turn>' if loop.index0 }}"))
    (tmp_path / "given.jinja").write_text(ending_with("[a]"))
    settings = {"adapter_map": {str(adapter): "own"}, "chat_template": str(tmp_path / "given.jinja"), "threads": 1}
    with LLM(folder, **settings) as llm:
        script = saying("▁cat", "<|im_end|>", "▁is", "<end_of_turn>", "▁here")
        assert outcome(llm.chat("Once", adapter_name="own", **script)) == ("cat is", "stop")
        assert outcome(llm.chat("Once", **script)) == ("cat is here", "length")
        spelt = saying("▁cat", "<0x5B>", "<0x61>", "<0x5D>", "▁here")
        assert outcome(llm.chat("Once", **spelt)) == ("cat", "stop")


def test_a_broken_template_leaves_completions_alone(folder, tmp_path):
    (shutil.copytree(folder, tmp_path / "model") / "chat_template.jinja").write_text("{% if %}")
    with LLM(tmp_path / "model", threads=1) as llm:
        assert outcome(llm.generate("Once", **saying("▁cat", "</s>")).outputs[0]) == (" cat", "stop")
