import json
from pathlib import Path

from openllm import store
from openllm.text.templates.given import read_given_templates
from openllm.text.tokenizers.files import find_templates
from tests.support.bentos import ADAPTER_FILES, manifest_of
from tests.support.program import openllm as command
from tests.support.store import write_files


def test_a_bento_holds_named_templates_and_its_adapters_own(model):
    templates = {"default": '{{ messages[0]["content"] }}', "tool_use": "{{ tools }}\n{{ messages }}"}
    Path("tokenizer_config.json").write_text(json.dumps({"chat_template": templates}), encoding="utf-8-sig")
    write_files(Path("lora"), ADAPTER_FILES | {"chat_template.jinja": b"{{ messages }}!"})
    options = ("--chat-template", "tokenizer_config.json", "--adapter-id", "lora", "-ojson")
    path = Path(json.loads(command("build", model, *options).ok)["path"])
    manifest = manifest_of(path)
    assert read_given_templates(str(path / "src" / manifest["settings"]["chat_template"])) == templates
    assert find_templates(store.resolve_adapter(manifest["adapters"]["lora"])) == {"default": "{{ messages }}!"}
