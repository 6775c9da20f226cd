"""The file of models, and the flags of `serve`."""

import re

import pytest

from openllm.server.catalog.models_file import read_models_file
from openllm.server.catalog.settings import ServeSettings
from openllm.settings import read_duration
from openllm_core.exceptions import ValidationError

TEXT = """\
[models.chat]
model_id = "weights"   # a folder beside this file
aliases = ["gpt-4o", "é:latest"]
keep_alive = "1h30m"
quantise = "int8"
max_tokens = 7
adapter_map = { "./lora" = "poet" }

[models."hf.co/org/name-1.5:latest"]
aliases = "one"
"""


def read(folder, content):
    (file := folder / "models.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_models_file(str(file))


@pytest.mark.parametrize("saved", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n"), f"version = 1\n{TEXT.rstrip()}"])
def test_a_file_as_editors_save_it(tmp_path, saved):
    (tmp_path / "weights").mkdir()
    chat, other = read(tmp_path, saved)
    assert (chat.name, chat.aliases, chat.adapters, chat.keep_alive) == ("chat", ("gpt-4o", "é"), ("poet",), 5400)
    assert chat.keywords == {
        "model_id": str(tmp_path / "weights"),
        "quantize": "int8",
        "max_new_tokens": 7,
        "adapter_map": {str(tmp_path / "lora"): "poet"},
    }
    assert (other.keywords, other.aliases, other.keep_alive) == ({"model_id": "org/name-1.5"}, ("one",), None)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("utf-16"), "not in UTF-8"),
        ("[models.a]\nmodel_id = org/name", "line 2"),
        ("[model.a]", "'model' is outside a model's table"),
        ("[[models]]\nname = 'a'", "[models.NAME]"),
        ("version = 2", "this OpenLLM reads 1"),
        ("[models.llama3.2]", '[models."llama3.2"]'),
        ("[models.a]\nquantizee = 'int8'", "Did you mean 'quantize'?"),
        ("[models.a]\ntemperature = 'warm'", "the model 'a': temperature must be a number"),
        ("[models.a]\nkeep_alive = 'soon'", "keep_alive must be seconds"),
        ("[models.a]\nport = 1", "a flag of `openllm serve`"),
        ("[models.a]\nthreads = 1", "--threads"),
        ("[models.a]\nembedding_model = 'b'", "a table of its own"),
        ("[models.a]\nmodel_id = ''", "model_id is empty"),
        ("[models.a]\n[models.b]\naliases = ['A:latest']", "'A' is the name of two"),
        ('[models."a\\nb"]', "one line"),
    ],
)
def test_a_mistake_is_named_with_its_file(tmp_path, content, message):
    with pytest.raises(ValidationError, match=re.escape(message)) as caught:
        read(tmp_path, content)
    assert "models.toml" in str(caught.value)


def test_durations():
    given = [300, "300", "5m", " 1h30m ", "1.5s", "250ms", "-1m", -1, "0"]
    assert list(map(read_duration, given)) == [300, 300, 300, 5400, 1.5, 0.25, -60, -1, 0]
    for bad in ("", "m", "5 m", "5d", "nan", "9" * 400 + "h", 10**400, True, None, [1]):
        with pytest.raises(ValueError):
            read_duration(bad)


@pytest.mark.parametrize("opening", [{"host": "0.0.0.0"}, {"cors": True}, {"allowed_host": "llm.example.com"}])
def test_pulling_needs_a_key_once_others_can_call(opening):
    with pytest.raises(ValidationError, match="set --api-key"):
        ServeSettings.of(allow_pull=True, **opening)
    assert ServeSettings.of(allow_pull=True, api_key="k", **opening).catalog.allow_pull


@pytest.mark.parametrize("setting", [{"trust_remote_code": True}, {"model_id": "a/b"}, {"replicas": 2}])
def test_a_setting_for_one_model_is_refused(setting):
    with pytest.raises(ValidationError, match=next(iter(setting))):
        ServeSettings.of(**setting)
