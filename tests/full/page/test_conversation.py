import re

import pytest
from playwright.sync_api import expect

from tests.full.page.driver import ENDLESS, user
from tests.support.server import eventually

QUESTION = "What is the capital of France?"


def plain_reply(server, **fields):
    reply = server.http.post("/v1/chat/completions", json=fields).raise_for_status().json()
    return reply["choices"][0]["message"]["content"], reply["usage"]["completion_tokens"]


def test_a_conversation_gets_the_servers_own_replies(chat, smol):
    assert chat.page.url == f"{smol.address}/chat"
    expect(chat.page).to_have_title("SmolLM2-135M-Instruct · OpenLLM")
    text, num_tokens = plain_reply(smol, messages=[user(QUESTION)])
    assert "Paris" in text
    chat.ask(QUESTION)
    expect(chat.answer).to_have_text(text)
    expect(chat.facts).to_have_text(re.compile(rf"^\d+\.\d tokens/s · {num_tokens} tokens$"))
    expect(chat.page.get_by_role("status")).to_have_text(text)
    assert chat.requests[0].keys() == {"messages", "n", "stream", "stream_options"}

    chat.ask("And of Spain?", max_tokens=3)
    history = [user(QUESTION), {"role": "assistant", "content": text}, user("And of Spain?")]
    assert chat.requests[1]["messages"] == history
    expect(chat.facts).to_contain_text("Cut off at the token limit: raise “Max tokens” in Settings")


def test_the_speed_leaves_out_the_wait_for_the_first_token(chat):
    speeds = chat.page.evaluate("""async () => {
        const { tokensPerSecond } = await import("./chat/turn.js");
        const streamed = { numTokens: 101, secondsToFirst: 3, secondsToLast: 5 };
        return [streamed, { numTokens: 100, secondsToFirst: 4, secondsToLast: 4 }].map(tokensPerSecond);
    }""")
    assert speeds == [50, 25]


def test_stop_ends_the_work_and_retry_replaces_the_reply(chat, smol):
    num_hang_ups = smol.metric("openllm_errors_total", code="client_hung_up")
    chat.send("Tell a story.", **ENDLESS)
    expect(chat.facts).to_have_text(re.compile(r"^~\d+\.\d tokens/s$"))
    expect(chat.button("Retry")).to_be_hidden()
    chat.button("Stop").click()
    expect(chat.facts).to_contain_text("Stopped")
    expect(chat.answer).not_to_be_empty()
    expect(chat.error).to_be_hidden()
    eventually(lambda: smol.metric("openllm_errors_total", code="client_hung_up") == num_hang_ups + 1)

    chat.extra_fields = {}
    chat.set({"Max tokens": 4})
    chat.button("Retry").click()
    expect(chat.facts).to_contain_text("· 4 tokens")
    expect(chat.turns).to_have_count(1)
    assert chat.requests[1]["messages"] == [user("Tell a story.")]


def test_a_reload_keeps_the_conversation_and_a_new_chat_starts_afresh(chat):
    chat.hear("**Kept**")
    chat.send("Go on.", **ENDLESS)
    expect(chat.facts).to_contain_text("tokens/s")
    chat.page.reload()
    expect(chat.turns.first.locator("strong")).to_have_text("Kept")
    expect(chat.facts).to_contain_text("Stopped")

    chat.send("Go on.", **ENDLESS)
    expect(chat.answer).not_to_be_empty()
    chat.button("New chat").click()
    expect(chat.page.get_by_text("What would you like to ask?")).to_be_visible()
    chat.ask("Afresh", max_tokens=2)
    assert chat.requests[-1]["messages"] == [user("Afresh")]


def test_settings_show_the_defaults_reach_the_server_and_last(chat, smol):
    expect(chat.page.get_by_label("Temperature")).to_have_attribute("placeholder", "0")
    sampling = {"temperature": 1.5, "max_new_tokens": 9, "top_p": 0.95, "top_k": 40, "min_p": 0, "seed": 7}
    labels = ["Temperature", "Max tokens", "Top p", "Top k", "Min p", "Seed"]
    chat.set({"System prompt": "Be brief.", **dict(zip(labels, sampling.values(), strict=True))})
    chat.page.reload()
    chat.ask(QUESTION)
    fields = sampling | {"messages": [{"role": "system", "content": "Be brief."}, user(QUESTION)]}
    assert fields.items() <= chat.requests[0].items()
    chat.button("Copy").click()
    assert chat.clipboard() == plain_reply(smol, **fields)[0]

    chat.button("Settings").click()
    chat.button("Reset to defaults").click()
    chat.page.reload()
    chat.ask(QUESTION, max_tokens=2)
    assert chat.requests[1].keys() == {"messages", "n", "stream", "stream_options"}
    assert chat.requests[1]["messages"][0]["role"] == "user"


def test_a_setting_out_of_range_is_pointed_out_and_the_message_is_kept(chat):
    chat.set({"Temperature": 3})
    expect(chat.page.get_by_label("Temperature")).to_be_focused()
    chat.page.keyboard.press("Escape")
    chat.send("Hello")
    expect(chat.page.get_by_label("Temperature")).to_be_focused()
    expect(chat.page.locator("#composer textarea")).to_have_value("Hello")
    assert chat.requests == []


@pytest.mark.parametrize(
    ("label", "typed", "sent"),
    [
        ("Temperature", "0,2", {"temperature": 0.2}),
        ("Top p", " ,95 ", {"top_p": 0.95}),
        ("Min p", "\uff10\uff0e\uff11", {"min_p": 0.1}),
        ("Repetition penalty", "1,050", {"repetition_penalty": 1.05}),
        ("Seed", "1,000", {"seed": 1000}),
        ("Seed", "12\u202f345", {"seed": 12345}),
        ("Top k", "1.000", {"top_k": 1000}),
    ],
)
def test_a_number_is_read_as_people_type_it(chat, label, typed, sent):
    chat.button("Settings").click()
    chat.page.get_by_label(label).press_sequentially(typed)
    chat.button("Done").click()
    chat.ask("Hello", max_tokens=1)
    assert sent.items() <= chat.requests[0].items()


def test_what_is_no_such_number_is_pointed_out(chat):
    chat.button("Settings").click()
    for label, typed in [("Top k", "2,5"), ("Temperature", "0,2,1"), ("Top p", "0x1"), ("Seed", "9" * 17)]:
        field = chat.page.get_by_label(label)
        field.fill(typed)
        chat.button("Done").click()
        expect(field).to_be_focused()
        assert "number from 0" in field.evaluate("(node) => node.validationMessage")
        chat.button("Reset to defaults").click()


def test_settings_changed_in_two_tabs_are_both_kept(chat):
    other = chat.another_tab()
    chat.set({"Temperature": 0.5})
    other.set({"Seed": 7})
    for tab in (chat, other, chat.another_tab()):
        expect(tab.page.get_by_label("Temperature")).to_have_value("0.5")
        expect(tab.page.get_by_label("Seed")).to_have_value("7")


def test_an_adapter_is_chosen_and_remembered(chat, smol):
    choice = chat.page.get_by_label("Adapter")
    expect(choice.locator("option")).to_have_text(["SmolLM2-135M-Instruct", "pirate"])
    choice.select_option("pirate")
    chat.page.reload()
    chat.connected().ask(QUESTION, max_tokens=12)
    expect(chat.facts).to_contain_text("pirate")
    chat.button("Copy").click()
    base, adapted = (plain_reply(smol, messages=[user(QUESTION)], max_tokens=12, model=m)[0] for m in (None, "pirate"))
    assert chat.clipboard() == adapted != base


def test_it_works_where_storage_is_refused(visit, smol):
    refuse = """for (const area of ["localStorage", "sessionStorage"])
        Object.defineProperty(window, area, { get() { throw new DOMException("Denied", "SecurityError"); } });"""
    chat = visit(smol.address, before=refuse).connected()
    chat.set({"Max tokens": 2})
    chat.ask("Hello")
    expect(chat.facts).to_contain_text("2 tokens")
    expect(chat.unsaved).to_contain_text("lets the page save nothing")


def test_events_are_read_alike_however_the_bytes_arrive(chat):
    readings = chat.page.evaluate(r"""async () => {
        const { eventData } = await import("./chat/sse.js");
        const bytes = new TextEncoder().encode(": keep-alive\n\ndata: é\u2028😀\r\n\r\ndata: [DONE]\n\ndata: cut");
        const read = (pieces) => Array.fromAsync(eventData(new ReadableStream({
            start(stream) { pieces.forEach((piece) => stream.enqueue(piece)); stream.close(); },
        })));
        return [await read([bytes]), await read([...bytes].map((byte) => Uint8Array.of(byte)))];
    }""")
    assert readings == [["é\u2028😀", "[DONE]"]] * 2
