import pytest

from tests.support.puppet import END, saying
from tests.support.wire import refusal

PATH = "/v1/generate"


@pytest.mark.parametrize(("stop", "text"), [(None, "Hmm"), ([], "Hmm!?Sure"), ("Sure", "Hmm!?")])
def test_a_stop_replaces_the_servers_even_if_it_is_empty(puppet, stop, text):
    body = {"prompt": "Hello", "stop": stop, "llm_config": saying("Hmm", "!?", "Sure", END)}
    assert puppet.http.post(PATH, json=body).json()["outputs"][0]["text"] == text


@pytest.mark.parametrize("setting", [{"max_tokens": 1}, {"temperature": 0}, {"generation_config": {}}])
def test_a_setting_outside_llm_config_is_refused_and_not_ignored(puppet, setting):
    error = refusal(puppet.http.post(PATH, json={"prompt": "Hello", "user": "harmless", **setting}))
    assert [error.param] == list(setting) and "llm_config" in error.message
