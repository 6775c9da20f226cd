from playwright.sync_api import expect

from tests.full.page.driver import KEY
from tests.full.page.proxy import proxy_to
from tests.support.models import SMOLLM
from tests.support.puppet import END, failing_after, saying
from tests.support.server import ServerProcess


def test_the_key_is_asked_for_until_it_is_right_and_stays_in_the_tab(visit, puppet):
    chat = visit(puppet.address)
    refusal = chat.page.get_by_text("The server refused that key.")
    expect(chat.page.get_by_role("dialog")).to_contain_text("This server needs an API key")
    expect(refusal).to_be_hidden()
    chat.give_key("wrong")
    expect(refusal).to_be_visible()
    chat.give_key(f" {KEY} ").connected()
    expect(chat.page.locator("#model-name")).to_have_text("<i>puppet")
    expect(chat.page.get_by_label("Adapter")).to_be_hidden()

    chat.page.reload()
    chat.connected().ask("a", **saying("Sure", END))
    expect(chat.answer).to_have_text("Sure")
    assert "secr" not in chat.page.evaluate("JSON.stringify(localStorage) + document.cookie + location")

    chat.button("Settings").click()
    chat.button("Forget the API key").click()
    expect(chat.page.get_by_role("dialog")).to_contain_text("This server needs an API key")


def test_with_the_key_declined_a_message_asks_again_and_then_goes(visit, puppet):
    chat = visit(puppet.address)
    chat.button("Cancel").click()
    expect(chat.page.get_by_role("alert")).to_contain_text("needs an API key")
    chat.send("a", **saying("Sure", END))
    chat.give_key(KEY).connected()
    expect(chat.answer).to_have_text("Sure")
    expect(chat.page.get_by_role("alert")).to_have_count(0)


def test_a_refusal_is_explained_and_leaves_the_history_clean(chat):
    chat.ask("word " * 9000)
    expect(chat.error).to_contain_text("8192 tokens")
    expect(chat.error).to_contain_text("earlier messages")
    chat.ask("Hello", max_tokens=2)
    assert chat.requests[-1]["messages"] == [{"role": "user", "content": "Hello"}]


def test_a_failure_within_a_reply_keeps_what_came(visit, puppet):
    chat = visit(puppet.address).give_key(KEY).connected()
    chat.ask("a", **failing_after("Sure", "!?"))
    expect(chat.answer).to_have_text("Sure!?")
    expect(chat.error).to_contain_text("token")


def test_an_empty_reply_is_named(visit, puppet):
    chat = visit(puppet.address).give_key(KEY).connected()
    chat.ask("a", **saying(END))
    expect(chat.facts).to_have_text("The model gave no answer · 1 token")


def test_a_server_that_dies_is_reported_directly_and_through_a_proxy(visit):
    with ServerProcess(SMOLLM) as server, proxy_to(server.address) as address:
        direct, proxied = visit(server.address).connected(), visit(address).connected()
        direct.send("Tell a story.", ignore_eos=True)
        expect(direct.facts).to_contain_text("tokens/s")
        server.close()
        expect(direct.error).to_contain_text("The connection was lost")
        expect(direct.answer).not_to_be_empty()
        direct.button("Retry").click()
        expect(direct.error).to_contain_text("cannot be reached")
        proxied.ask("Hello")
        expect(proxied.error).to_contain_text("502 Bad Gateway")
