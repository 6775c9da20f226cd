import contextlib
import re

from playwright.sync_api import expect

from tests.full.page.driver import COMPLETIONS, ENDLESS, KEY
from tests.full.page.proxy import proxy_to
from tests.support.models import SMOLLM
from tests.support.puppet import CONTEXT_LENGTH, END, VOCABULARY, failing_after, saying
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
    expect(chat.error).to_contain_text("This message is too long for the model. Shorten it with “Edit”")
    chat.ask("Hello", max_tokens=2)
    assert chat.requests[-1]["messages"] == [{"role": "user", "content": "Hello"}]


def test_a_lack_of_room_gets_the_cure_that_fits(visit, puppet):
    chat = visit(puppet.address).give_key(KEY).connected()
    chat.set({"Max tokens": 5000})
    chat.ask("a", **saying("Sure", END))
    expect(chat.error).to_contain_text("“Max tokens” is too high. In Settings, empty it or lower it to")
    chat.set({"Max tokens": re.search(r"lower it to (\d+)", chat.error.text_content())[1]})
    chat.button("Retry").click()
    expect(chat.answer).to_have_text("Sure")

    chat.set({"Max tokens": "", "System prompt": "§" * CONTEXT_LENGTH})
    chat.ask("a")
    expect(chat.error).to_contain_text("The “System prompt” is too long")

    chat.set({"System prompt": ""})
    chat.ask("§" * 400, max_tokens=CONTEXT_LENGTH, ignore_eos=True, logit_bias={VOCABULARY["!?"]: 100})
    expect(chat.facts).to_contain_text("the conversation is full: start a “New chat”")
    chat.ask("a")
    expect(chat.error).to_contain_text("This conversation is full. Start a “New chat”, or “Remove”")
    expect(chat.error).not_to_contain_text("Shorten")
    chat.turns.nth(-2).get_by_role("button", name="Remove").click()
    chat.extra_fields = saying("!?", END)
    chat.button("Retry").click()
    expect(chat.answer).to_have_text("!?")


@contextlib.contextmanager
def stalled(server):
    workers = server.workers()
    for worker in workers:
        worker.suspend()
    try:
        yield
    finally:
        for worker in workers:
            worker.resume()


def test_a_server_that_stalls_is_named_before_a_reply_and_within_one(chat, smol):
    hint = chat.turns.last.locator(".wait")
    with stalled(smol):
        chat.send("Tell a story.", **ENDLESS)
        expect(hint).to_have_text("The server is not answering. Wait for it, or choose “Stop” and then “Retry”.")
    expect(chat.answer).not_to_be_empty()
    expect(hint).to_be_hidden()
    with stalled(smol):
        expect(hint).to_contain_text("not answering")
        chat.button("Stop").click()
        expect(hint).to_be_hidden()


def test_a_long_wait_at_a_server_that_answers_is_explained(chat):
    chat.page.route(COMPLETIONS, lambda route: None)
    chat.send("Hello")
    expect(chat.turns.last.locator(".wait")).to_contain_text("The server is busy")


def test_a_slow_first_answer_is_named_and_awaited(chat):
    held = []
    chat.page.route("**/v1/models", lambda route: held.append(route))
    chat.page.reload()
    expect(chat.page.get_by_role("alert")).to_contain_text("not answering")
    held[-1].continue_()
    expect(chat.connected().page.get_by_role("alert")).to_have_count(0)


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
        reply = direct.answer.text_content()
        direct.button("Retry").click()
        expect(direct.error).to_contain_text("cannot be reached")
        direct.expect_turns(("Tell a story.", reply))
        proxied.ask("Hello")
        expect(proxied.error).to_contain_text("502 Bad Gateway")
