"""Several conversations, and where they are stored."""

import json
import random

from playwright.sync_api import expect

from tests.full.page.driver import ENDLESS, user

FILL = """(area) => {
    for (let size = 2 ** 22, index = 0; size >= 1; size /= 2)
        try { for (;;) window[area].setItem(index++, "x".repeat(size)); } catch {}
}"""
RELEASED_TURN = {
    "prompt": "Old",
    "adapter": "pirate",
    "thinking": "",
    "answer": "**Arr**",
    "error": "",
    "end": "stop",
    "numTokens": 5,
    "isCountExact": True,
    "secondsToFirst": 1,
    "secondsToLast": 2,
}


def test_each_conversation_has_its_own_turns_and_draft(chat):
    chat.hear("One", "First")
    chat.box.fill("A draft")
    chat.button("New chat").click()
    chat.hear("Two", "Second")
    chat.button("New chat").click()
    chat.box.fill("Never sent")
    expect(chat.reload().rows).to_have_text(["Never sent", "Second", "First"])
    chat.button("First").click()
    chat.expect_turns(("First", "One"))
    expect(chat.box).to_have_value("A draft")
    expect(chat.button("First")).to_have_attribute("aria-current", "true")


def test_a_reply_goes_on_behind_another_conversation_until_its_own_is_deleted(chat):
    chat.send("Story", **ENDLESS)
    expect(chat.answer).not_to_be_empty()
    chat.button("New chat").click()
    chat.hear("Two", "Second")
    expect(chat.button("Story Replying")).to_be_visible()
    chat.options("Story").button("Delete").click()
    expect(chat.rows).to_have_text(["Second"])
    assert "Story" not in chat.stored("sessionStorage")
    chat.button("Undo").click()
    expect(chat.facts).to_contain_text("Stopped")
    expect(chat.answer).not_to_be_empty()


def test_a_conversation_is_renamed_and_exported(chat):
    message, title = "Is <b> ``` bold?", "<i>a/b</i> é"
    chat.hear("**Yes**", message)
    chat.options(message).page.get_by_label("Name", exact=True).fill(title)
    chat.button("Rename").click()
    expect(chat.reload().rows).to_have_text([title])

    markdown = f"# \\<i\\>a/b\\</i\\> é\n\n## You\n\n````text\n{message}\n````\n\n## The model\n\n**Yes**\n"
    assert chat.exported(title, "Export Markdown") == ("i a b i é.md", markdown)
    data = json.loads(chat.exported(title, "Export JSON")[1])
    assert (data["version"], data["title"]) == (1, title)
    assert data["messages"] == [user(message), {"role": "assistant", "content": "**Yes**"}]
    [[turn]] = data["turns"]
    assert {"shown": True, "prompt": message, "answer": "**Yes**", "end": "stop"}.items() <= turn.items()


def test_an_export_closes_the_code_in_which_a_reply_ended(chat):
    whole = "```a``` is\n\n````md\n```\n````"
    chat.hear("```python\nx = 1", "First")
    chat.hear(whole, "Second")
    _, markdown = chat.exported("First", "Export Markdown")
    assert "x = 1\n```\n\n## You" in markdown
    assert markdown.endswith(f"{whole}\n")


def test_conversations_outlast_the_tab_only_while_that_is_turned_on(chat):
    chat.hear("One", "Private")
    assert "Private" not in chat.stored("localStorage")
    other = chat.another_tab()
    other.hear("Two", "Second")
    expect(other.rows).to_have_text(["Second"])

    chat.keep()
    expect(chat.rows).to_have_text(["Second", "Private"])
    later = chat.another_tab()
    chat.page.close()
    later.button("Private").click()
    later.expect_turns(("Private", "One"))

    later.keep(False)
    expect(other.page.get_by_label("Keep in this browser")).not_to_be_checked()
    for tab in (later, other):
        expect(tab.reload().rows).to_have_text(["Second", "Private"])
    assert later.stored("localStorage") == "{}"


def test_two_tabs_in_one_conversation_keep_all_of_each_others_work(chat):
    chat.keep()
    chat.hear("One", "First")
    other = chat.another_tab()
    other.button("First").click()
    chat.send("Story", **ENDLESS)
    expect(other.facts).to_contain_text("Unfinished")
    other.hear("Two", "Second")
    other.options("First").page.get_by_label("Name", exact=True).fill("Shared")
    other.button("Rename").click()
    other.box.fill("Theirs")
    chat.box.fill("Mine")
    chat.button("Stop").click()
    for tab, draft in [(chat, "Mine"), (other, "Theirs")]:
        expect(tab.reload().turns.locator(".prompt")).to_have_text(["First", "Story", "Second"])
        expect(tab.rows).to_have_text(["Shared"])
        expect(tab.box).to_have_value(draft)


def test_a_delete_reaches_other_tabs_but_spares_a_reply_in_progress(chat):
    chat.keep()
    chat.hear("One", "First")
    chat.send("Story", **ENDLESS)
    expect(chat.answer).not_to_be_empty()
    other = chat.another_tab()
    other.options("First").button("Delete").click()
    expect(chat.turns.locator(".prompt")).to_have_text(["Story"])
    chat.button("Stop").click()
    expect(other.reload().rows).to_have_text(["Story"])


def test_tabs_that_write_and_switch_keeping_at_random_lose_no_record(chat):
    tabs = [chat, chat.another_tab(), chat.another_tab()]
    chance, names = random.Random(0), []
    for index in range(24):
        tab = chance.choice(tabs)
        if chance.random() < 0.4:
            tab.page.get_by_label("Keep in this browser").click()
        else:
            names.insert(0, f"Message {index}")
            tab.button("New chat").click()
            tab.send(names[0], max_tokens=1)
    chat.reload().keep()
    for tab in tabs:
        expect(tab.rows).to_have_text(names)


def test_what_the_released_page_stored_still_opens(chat):
    old = {
        "sessionStorage": {"turns": [RELEASED_TURN, RELEASED_TURN | {"prompt": "Cut", "end": None}]},
        "localStorage": {"adapter": "pirate", "settings": {"temperature": "1e-1", "system": "Be brief."}},
    }
    for area, values in old.items():
        chat.page.evaluate(f"{area}.clear()")
        for name, value in values.items():
            chat.page.evaluate(f"(text) => {area}.setItem('openllm:v1:/chat:{name}', text)", json.dumps(value))
    chat.reload().reload().expect_turns(("Old", "Arr"), ("Cut", "Arr"))
    expect(chat.facts).to_have_text("Stopped · pirate · 4.0 tokens/s · 5 tokens")
    chat.ask("New", max_tokens=1)
    assert {"model": "pirate", "temperature": 0.1}.items() <= chat.requests[0].items()
    assert len(chat.requests[0]["messages"]) == 6


def test_damaged_records_and_those_of_a_later_format_are_left_alone(chat):
    chat.keep()
    chat.hear("One", "First")
    strangers = {
        "openllm:v2:/chat:conversation/a/turn-a": "{",
        "openllm:v2:/chat:conversation/b/turn-b": '{"time": 1, "value": {"prompt": 5}}',
        "openllm:v3:/chat:conversation/c/turn-c": '{"time": 1, "value": "later"}',
    }
    chat.page.evaluate("(items) => { Object.assign(localStorage, items); }", strangers)
    expect(chat.reload().rows).to_have_text(["First"])
    assert strangers.items() <= json.loads(chat.stored("localStorage")).items()


def test_a_full_storage_is_told_and_survived_and_a_delete_cures_it(chat):
    chat.keep()
    chat.hear("One", "Bulk" + " bulk" * 400)
    chat.button("New chat").click()
    chat.page.evaluate(FILL, "localStorage")
    chat.hear("Two", "Second")
    expect(chat.unsaved).to_contain_text("storage is full")
    chat.reload().expect_turns(("Second", "Two"))
    expect(chat.unsaved).to_contain_text("storage is full")

    chat.page.locator("#sidebar .more").last.click()
    chat.button("Delete").click()
    expect(chat.unsaved).to_be_hidden()
    expect(chat.another_tab().rows).to_have_text(["Second"])


def test_a_refused_paste_of_5_mb_folds_can_be_removed_and_ends_no_saving(chat):
    chat.hear("One", "First")
    # In one go, which spares Chromium laying it out twice.
    chat.box.evaluate("""(box) => {
        box.value = "word ".repeat(1e6);
        box.dispatchEvent(new Event("input"));
        box.form.requestSubmit();
    }""")
    expect(chat.error).to_contain_text("This message is too long")
    expect(chat.button("Show all 4,999,999 characters")).to_be_visible()
    assert len(chat.turns.last.locator(".prompt").text_content()) < 2000
    expect(chat.unsaved).to_contain_text("too long to save")
    chat.hear("Two", "Second")
    assert "Second" in chat.stored("sessionStorage")
    chat.button("Remove").nth(1).click()
    expect(chat.unsaved).to_be_hidden()
    chat.reload().expect_turns(("First", "One"), ("Second", "Two"))
