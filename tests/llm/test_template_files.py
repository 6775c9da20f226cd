"""Chat templates and a checkpoint's small files, as people save them."""

import json
import shutil

import pytest

from openllm import LLM, ModelLoadError, NotFoundError, ValidationError
from tests.support.tiny import tiny_adapter, tiny_checkpoint
from tests.support.vocabularies import save_tokenizer, sentencepiece_bpe

TEMPLATE = "{% for m in messages %}\n[{{ m.role }}] {{ m.content }}{{ eos_token }}\n{% endfor %}"
PROMPT = "[user] a cat</s>\n"
OTHER = "{% for m in messages %}{{ m.content }}|{{ eos_token }}{% endfor %}"
TOOLS = [{"type": "function", "function": {"name": "clock"}}]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """The first takes our own tokenizer and the fused runner, and the second transformers' tokenizer and model."""
    folders = {}
    for model_type in ("mistral", "gpt_neox"):
        folder, tokenizer = tmp_path_factory.mktemp(model_type), sentencepiece_bpe()
        save_tokenizer(folder, tokenizer, tokenizer_class="TokenizersBackend")
        (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}, indent=1))
        (folder / "chat_template.jinja").write_text(TEMPLATE)
        folders[model_type] = tiny_checkpoint(folder, model_type, vocab_size=tokenizer.get_vocab_size())
    return folders


@pytest.fixture(params=["mistral", "gpt_neox"])
def folder(request, originals, tmp_path):
    return shutil.copytree(originals[request.param], tmp_path / "model")


def save_again(file, encoding):
    file.write_text(file.read_text(), encoding=encoding, newline="\r\n")


def given(originals, tmp_path, name, text):
    (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8-sig")
    return LLM(originals["mistral"], chat_template=str(tmp_path / name))


@pytest.mark.parametrize("name", ["chat_template.json", "tokenizer_config.json", "template.txt"])
@pytest.mark.parametrize(
    "stored", [OTHER, {"default": OTHER}, [{"name": "chatml", "template": OTHER}]], ids=["one", "dict", "list"]
)
def test_a_json_file_gives_the_template_inside(originals, tmp_path, name, stored):
    llm = given(originals, tmp_path, name, {"eos_token": "no", "chat_template": stored})
    assert llm.render_chat("a cat") == "a cat|</s>"


def test_named_templates_keep_their_uses(originals, tmp_path):
    for_tools = "{% for tool in tools %}<tool_call>{{ tool.function.name }}{{ tool.function.description }}{% endfor %}"
    for_tools += OTHER
    named = [{"name": "default", "template": OTHER}, {"name": "tool_use", "template": for_tools}]
    llm = given(originals, tmp_path, "named.json", {"chat_template": named})
    assert (llm.render_chat("a"), llm.render_chat("a", tools=TOOLS)) == ("a|</s>", "<tool_call>clocka|</s>")


def test_a_vision_models_template_gets_the_text_as_a_part(originals, tmp_path):
    source = "{% for m in messages %}{% for part in m.content %}({{ part.text }}){% endfor %}{% endfor %}"
    assert given(originals, tmp_path, "vision.json", {"chat_template": source}).render_chat("a cat") == "(a cat)"


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("format.txt", "### Instruction:\n{prompt}\n### Response:", "leaves the user's message out"),
        ("variable.jinja", "{{ prompt.text.strip() }}", "leaves the user's message out"),
        ("key.jinja", "{% for m in messages %}{{ bos_token + m.role }}{{ m.text }}{% endfor %}", "message out"),
        ("Modelfile", "{{ if .System }}{{ .System }}{{ end }}{{ .Prompt }}", "Go template"),
        ("go.tmpl", "{{- range $i, $_ := .Messages }}{{ .Content }}{{ end }}", "Go template"),
        ("stray.jinja", "{{ messages }}{% break %}", "cannot be compiled"),
        ("tokenizer_config.json", {"eos_token": "</s>"}, "holds no chat_template"),
        ("number.json", {"chat_template": 5}, "must be a string"),
        ("inner.json", {"chat_template": "{prompt}"}, "leaves the user's message out"),
        ("two.json", {"chat_template": {"a": OTHER, "b": OTHER}}, "name one of them default"),
        ("noted.json", '// Mine\n{"chat_template": "{{ messages }}"}', "not a JSON object"),
        ("cut.json", '{"chat_template": "{{ messages }}', "not a JSON object"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_by_name_at_the_start(originals, tmp_path, name, text, cause):
    with pytest.raises(ValidationError, match=f"{name}.*{cause}") as refusal:
        given(originals, tmp_path, name, text).load()
    assert refusal.value.param == "chat_template"


def test_a_checkpoints_template_never_drops_a_message_silently(folder):
    (folder / "chat_template.jinja").write_text("{prompt}")
    with pytest.raises(ValidationError, match="leaves the user's message out"):
        LLM(folder).render_chat("a cat")


def test_a_checkpoint_may_keep_its_template_in_chat_template_json(folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}), encoding="utf-8-sig")
    assert LLM(folder).render_chat("a cat") == PROMPT


@pytest.mark.parametrize("json_encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows_are_as_clean_ones(folder, json_encoding):
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [2], "eos_token_id": 2}, indent=1))
    settings = {"temperature": 0, "max_new_tokens": 6, "threads": 1}
    with LLM(folder, **settings) as llm:
        expected = llm.chat("a cat").token_ids
    for file in folder.glob("*.j*"):
        save_again(file, "utf-8-sig" if file.name in ("chat_template.jinja", "tokenizer.json") else json_encoding)
    with LLM(folder, **settings) as llm:
        assert llm.render_chat("a cat") == PROMPT
        assert llm.tokenizer.apply_chat_template([{"role": "user", "content": "a cat"}], tokenize=False) == PROMPT
        assert (llm.chat("a cat").token_ids, llm.config.generation_config.suppress_tokens) == (expected, (2,))


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("chat_template.jinja", "utf-16"), ("chat_template.jinja", "utf-16-le"), ("tokenizer_config.json", "cp1252")],
)
def test_another_encoding_is_named_with_its_file(folder, name, encoding):
    (folder / name).write_text('{"note": "é"}' if name.endswith("json") else TEMPLATE, encoding=encoding)
    with pytest.raises(ModelLoadError, match=f"{name} is in UTF-16 or some other encoding.*save it as UTF-8"):
        LLM(folder).load()


def test_a_given_template_in_utf16_is_named(originals, tmp_path):
    (tmp_path / "own.jinja").write_text(TEMPLATE, encoding="utf-16")
    with pytest.raises(ValidationError, match=r"own\.jinja is in UTF-16"):
        LLM(originals["mistral"], chat_template=str(tmp_path / "own.jinja")).load()


@pytest.fixture(scope="module")
def adapter(originals, tmp_path_factory):
    return tiny_adapter(tmp_path_factory.mktemp("adapter"), originals["mistral"])


def adapters_with(adapter, tmp_path, **tokenizer_configs):
    for name, settings in tokenizer_configs.items():
        folder = shutil.copytree(adapter, tmp_path / name)
        (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    return {str(tmp_path / name): name for name in tokenizer_configs}


def test_an_adapters_template_is_used_for_that_adapter(originals, adapter, tmp_path):
    adapters = adapters_with(adapter, tmp_path, own={"chat_template": OTHER, "eos_token": "<s>"}, plain={})
    with LLM(originals["mistral"], adapter_map=adapters, temperature=0, max_new_tokens=5, threads=1) as llm:
        prompts = [llm.render_chat("a cat", adapter_name=name) for name in ("own", "plain", None)]
        assert prompts == ["a cat|<s>", PROMPT, PROMPT]
        token_ids = llm.tokenize_chat("a cat", adapter_name="own")
        reply = llm.chat("a cat", adapter_name="own")
        assert reply.usage.prompt_tokens == len(token_ids) != len(llm.tokenize_chat("a cat"))
        assert reply.token_ids == llm.generate(token_ids, adapter_name="own").outputs[0].token_ids
        with pytest.raises(NotFoundError, match="Loaded: own, plain"):
            llm.render_chat("a cat", adapter_name="owm")


def test_a_copy_of_the_models_template_does_not_undo_the_given_one(originals, adapter, tmp_path):
    copy = {"chat_template": TEMPLATE, "pad_token": "<s>"}
    adapters = adapters_with(adapter, tmp_path, copy=copy, own={"chat_template": OTHER + "!"})
    (tmp_path / "given.jinja").write_text(OTHER)
    llm = LLM(originals["mistral"], adapter_map=adapters, chat_template=str(tmp_path / "given.jinja"))
    assert [llm.render_chat("a", adapter_name=name) for name in ("copy", "own")] == ["a|</s>", "a|</s>!"]


def test_an_adapters_bad_template_is_refused_at_the_start(originals, adapter, tmp_path):
    adapters = adapters_with(adapter, tmp_path, bad={"chat_template": "{prompt}"})
    with pytest.raises(ValidationError, match=r"adapter 'bad'.*leaves the user's message out"):
        LLM(originals["mistral"], adapter_map=adapters).load()
