"""The choice among the models of `openllm serve`."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.full.page.catalogs import serving
from tests.full.page.driver import ENDLESS
from tests.support.models import RERANKER, SMOLLM, checkpoint
from tests.support.puppet import END, saying


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("catalog")


@pytest.fixture(scope="module")
def catalog(folder, puppet_folder):
    broken = shutil.copytree(puppet_folder, folder / "broken")
    (broken / "model.safetensors").write_bytes(b"no weights")
    models = {
        "ranker": {"model_id": str(checkpoint(RERANKER))},
        "ann/small": {"model_id": puppet_folder, "aliases": ["gpt-4o-mini"], "temperature": 0.25},
        "bob/small": {"model_id": puppet_folder, "temperature": 0.75},
        "team/slow": {"model_id": puppet_folder, "llm_class": "gated_llm:GatedLLM"},
        "broken": {"model_id": str(broken)},
    }
    with serving(folder, models) as process:
        yield process


@pytest.fixture
def chat(visit, catalog):
    return visit(catalog.address).connected()


def choice(chat):
    return chat.page.get_by_label("Model or adapter")


def test_only_chat_models_are_offered_and_looking_loads_none(chat, catalog):
    states = {name: model["state"] for name, model in catalog.models().items()}
    expect(choice(chat).locator("option")).to_have_text(["ann/small", "bob/small", "slow", "broken"])
    choice(chat).select_option("slow")
    expect(chat.page.locator("#model-state")).to_have_text("Loads with your next message")
    expect(choice(chat.reload())).to_have_value("team/slow")
    assert {name: model["state"] for name, model in catalog.models().items()} == states


def test_a_model_is_shown_loading_and_then_answers(chat, folder):
    choice(chat).select_option("slow")
    chat.send("a", **saying("Sure", END))
    hint, state = chat.page.locator(".wait"), chat.page.locator("#model-state")
    expect(hint).to_have_text("Loading slow…")
    expect(state).to_have_text("Loading…")
    expect(chat.page.get_by_role("status")).to_have_text("Loading slow…")
    (folder / "open").touch()
    expect(chat.answer).to_have_text("Sure")
    expect(chat.facts).to_contain_text("slow")
    expect(hint).to_be_hidden()
    expect(state).to_be_hidden()


def test_a_conversation_opens_with_its_model_and_that_models_defaults(chat):
    temperature = chat.page.get_by_label("Temperature")
    for message, model, default in [("a", "ann/small", "0.25"), ("b", "bob/small", "0.75")]:
        chat.button("New chat").click()
        choice(chat).select_option(model)
        chat.ask(message, **saying("Sure", END))
        assert chat.requests[-1]["model"] == model
        expect(temperature).to_have_attribute("placeholder", default)
    chat.button("a").click()
    expect(choice(chat)).to_have_value("ann/small")
    expect(temperature).to_have_attribute("placeholder", "0.25")


def test_a_model_that_cannot_load_says_why_and_another_takes_over(chat):
    choice(chat).select_option("broken")
    chat.ask("a", **saying("Sure", END))
    expect(chat.error).to_contain_text("broken cannot be loaded")
    expect(chat.error).to_contain_text("choose another model")
    choice(chat).select_option("ann/small")
    chat.button("Retry").click()
    chat.expect_turns(("a", "Sure"))
    expect(chat.page.get_by_role("group", name="Versions")).to_be_hidden()


def test_a_wait_for_room_is_explained(visit, tmp_path):
    models = {name: {"model_id": SMOLLM} for name in ("one", "two")}
    with serving(tmp_path, models) as server:
        server.http.post("/v1/models/load", json={"model": "one"}).raise_for_status()
        memory = server.models()["one"]["memory"]
    with serving(tmp_path, models, memory_budget=memory * 3 // 2) as server:
        chat = visit(server.address).connected()
        chat.send("Story", **ENDLESS)
        expect(chat.answer).not_to_be_empty()
        other = chat.another_tab()
        choice(other).select_option("two")
        other.send("Hello", max_tokens=2)
        expect(other.page.locator(".wait")).to_have_text("two will load when other models have finished and made room.")
        chat.button("Stop").click()
        expect(other.facts).to_contain_text("2 tokens")


def test_a_server_with_no_chat_model_says_so(visit, tmp_path):
    with serving(tmp_path, {"ranker": {"model_id": str(checkpoint(RERANKER))}}) as server:
        expect(visit(server.address).page.get_by_role("alert")).to_contain_text("no model that chats")
