"""Behind a prefix, by keyboard, on a phone, in light and in dark."""

import re

import pytest
from playwright.sync_api import expect

from tests.full.page.driver import ENDLESS, PHONE
from tests.full.page.proxy import proxy_to

DISTANCE_TO_END = "(node) => node.scrollHeight - node.scrollTop - node.clientHeight"
COLOURS = """(node) => {
    const back = (node) => getComputedStyle(node).backgroundColor;
    let ground = node;
    while (back(ground) === "rgba(0, 0, 0, 0)") ground = ground.parentElement;
    return [getComputedStyle(node).color, back(ground)];
}"""


@pytest.mark.parametrize("entrance", ["", "chat/"])
def test_it_works_behind_a_path_prefix(visit, smol, entrance):
    with proxy_to(smol.address) as address:
        chat = visit(address).connected()
        chat.page.goto(address + entrance)
        assert chat.page.url == f"{address}chat"
        chat.hear("**Through** the proxy")
        expect(chat.answer.locator("strong")).to_have_text("Through")


def test_the_keyboard_alone_is_enough(chat):
    keyboard = chat.page.keyboard

    def reach(control):
        for _ in range(16):
            keyboard.press("Shift+Tab")
            if control.evaluate("(node) => node === document.activeElement"):
                return keyboard.press("Enter")
        return pytest.fail(f"Tab does not reach {control}")

    expect(chat.box).to_be_focused()
    chat.extra_fields = ENDLESS
    for key in ["Enter", "a", "Shift+Enter", "b", "Enter"]:
        keyboard.press(key)
    expect(chat.answer).not_to_be_empty()
    assert [request["messages"] for request in chat.requests] == [[{"role": "user", "content": "a\nb"}]]
    keyboard.type("next\n")
    expect(chat.box).to_have_value("next")
    keyboard.press("Escape")
    expect(chat.facts).to_contain_text("Stopped")

    reach(chat.button("Retry"))
    expect(chat.box).to_be_focused()
    reach(chat.button("Settings"))
    keyboard.press("Tab")
    expect(chat.page.get_by_label("System prompt")).to_be_focused()
    keyboard.press("Escape")
    expect(chat.button("Settings")).to_be_focused()
    expect(chat.button("Stop")).to_be_visible()
    reach(chat.button("New chat"))
    expect(chat.turns).to_have_count(0)

    reach(chat.button("Rename, export or delete a b"))
    keyboard.type("Letters\n")
    expect(chat.button("Rename, export or delete Letters")).to_be_focused()
    keyboard.press("Enter")
    reach(chat.button("Delete"))
    expect(chat.page.get_by_role("status")).to_have_text("Deleted “Letters”.")
    reach(chat.button("Undo"))
    expect(chat.turns).to_have_count(1)


def test_the_enter_that_ends_a_composition_sends_nothing(chat):
    chat.box.fill("にほん")
    chat.box.dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    expect(chat.box).to_have_value("にほん")


def test_on_a_phone_nothing_is_wider_than_the_screen(visit, smol):
    chat = visit(smol.address, **PHONE).connected()
    chat.box.press("a")
    chat.box.press("Enter")
    expect(chat.box).to_have_value("a\n")
    wide = "w" * 90
    chat.ask(wide, structured_outputs={"choice": [f"{wide}\n\n```\n{wide}\n```\n\n| {wide} |\n|-|"]})
    expect(chat.answer.locator("pre, table")).to_have_count(2)
    chat.button("Settings").tap()
    widths = chat.page.locator("html, .bar, #scroller, #settings").evaluate_all(
        "(all) => all.map((n) => n.scrollWidth)"
    )
    assert max(widths) <= PHONE["viewport"]["width"]
    chat.button("Done").tap()
    assert min(chat.button(name).bounding_box()["height"] for name in ["Send", "Retry", "New chat"]) >= 44


def test_on_a_phone_the_conversations_are_in_a_drawer(visit, smol):
    chat = visit(smol.address, **PHONE).connected()
    chat.hear("One", "w" * 90)
    chat.button("New chat").tap()
    expect(chat.rows).to_be_hidden()
    chat.button("Conversations").tap()
    assert chat.page.locator("#drawer").evaluate("(node) => node.scrollWidth <= node.clientWidth")
    chat.rows.tap()
    expect(chat.answer).to_have_text("One")
    expect(chat.rows).to_be_hidden()
    chat.page.set_viewport_size({"width": 1200, "height": 700})
    expect(chat.rows).to_be_visible()


def test_it_follows_the_reply_until_the_user_scrolls_up(chat):
    scroller = chat.page.get_by_role("main")
    chat.send("line\n" * 60, **ENDLESS)
    chat.button("Show all 299 characters").click()
    expect(chat.facts).to_contain_text("tokens/s")
    expect(chat.facts).to_be_in_viewport()
    scroller.press("Home")
    expect(chat.button("Go to the end")).to_be_visible()
    num_characters = len(chat.answer.text_content())
    expect(chat.answer).to_have_text(re.compile(f".{{{num_characters + 200}}}", re.DOTALL))
    assert scroller.evaluate(DISTANCE_TO_END) > 500
    chat.button("Go to the end").click()
    expect(chat.facts).to_be_in_viewport()


def luminance(colour):
    channels = [int(number) / 255 for number in re.findall(r"\d+", colour)[:3]]
    red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_both_schemes_have_the_contrast_of_wcag_aa(visit, smol, scheme):
    chat = visit(smol.address, color_scheme=scheme).connected()
    chat.hear("[a](https://example.com) `b`\n\n```python\ndef f(): return 'c', 1 # d\n```")
    chat.ask("a", max_tokens=9000)
    assert (luminance(chat.page.locator("html").evaluate(COLOURS)[1]) > 0.5) == (scheme == "light")
    selectors = [".prompt", ".answer a", "p code", "pre", "figcaption", ".facts", ".error", "dialog .primary"]
    selectors += [f".hljs-{name}" for name in ["keyword", "title", "string", "number", "comment"]]
    for selector in [*selectors, "#sidebar .title", "#sidebar .more", "#keep-hint", ".danger"]:
        darker, lighter = sorted(map(luminance, chat.page.locator(selector).first.evaluate(COLOURS)))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, selector
