"""Drafts, Edit, Retry, Remove and double clicks."""

import pytest
from playwright.sync_api import expect

from tests.full.page.driver import COMPLETIONS, ENDLESS, PHONE, exactly, user


def test_a_draft_and_an_edit_outlast_a_reload(chat):
    chat.hear("One", "First")
    chat.box.fill("A draft")
    expect(chat.reload().box).to_have_value("A draft")
    chat.button("Edit").click()
    expect(chat.box).to_have_value("First")
    chat.box.fill("Second")
    expect(chat.reload().box).to_have_value("Second")
    chat.expect_turns(("First", "One"))

    chat.button("Cancel edit").click()
    expect(chat.box).to_have_value("A draft")
    chat.button("Undo").click()
    expect(chat.box).to_have_value("Second")


def test_what_is_typed_before_the_scripts_arrive_is_kept(chat):
    held = []
    chat.page.route("**/main.js", lambda route: held.append(route))
    with chat.page.expect_request("**/main.js"):
        chat.page.reload(wait_until="commit")
    chat.box.fill("Early")
    held.pop().continue_()
    expect(chat.connected().box).to_have_value("Early")


def test_edit_and_retry_make_versions_and_the_chosen_one_is_the_history(chat):
    chat.hear("One", "First")
    chat.box.fill("A draft")
    chat.button("Edit").click()
    chat.send("Second", **exactly("Two"))
    chat.expect_turns(("Second", "Two"))
    expect(chat.box).to_have_value("A draft")
    chat.extra_fields = exactly("Three")
    chat.button("Retry").click()
    chat.expect_turns(("Second", "Three"))
    assert [request["messages"] for request in chat.requests[1:]] == [[user("Second")]] * 2

    chat.button("Earlier version").dblclick()
    chat.reload().expect_turns(("First", "One"))
    expect(chat.page.get_by_role("group", name="Versions")).to_have_text("1 of 3")
    chat.hear("Four", "Next")
    assert chat.requests[-1]["messages"] == [user("First"), {"role": "assistant", "content": "One"}, user("Next")]


def test_edit_twice_takes_nothing_away(chat):
    chat.hear("One", "First")
    chat.hear("Two", "Second")
    chat.button("Edit").dblclick()
    expect(chat.box).to_be_focused()
    chat.box.fill("Second, changed")
    chat.button("Edit").click()
    expect(chat.box).to_have_value("Second, changed")
    chat.expect_turns(("First", "One"), ("Second", "Two"))


def test_a_turn_stays_until_its_replacement_arrives(chat):
    chat.hear("One", "First")
    held = []
    chat.page.route(COMPLETIONS, lambda route: held.append(route))
    with chat.page.expect_request(COMPLETIONS):
        chat.button("Retry").click()
    expect(chat.button("Stop")).to_be_visible()
    chat.expect_turns(("First", "One"))
    held.pop().abort()
    expect(chat.error).to_contain_text("cannot be reached")
    chat.expect_turns(("First", "One"))

    chat.button("Edit").click()
    chat.send("Second")
    expect(chat.button("Stop")).to_be_visible()
    chat.reload().expect_turns(("First", "One"))
    expect(chat.box).to_have_value("Second")


def test_removals_are_undone_from_the_last_to_the_first(chat):
    pairs = [("First", "One"), ("Second", "Two"), ("Third", "Three")]
    for message, reply in pairs:
        chat.hear(reply, message)
    chat.button("Remove").first.dblclick()
    chat.expect_turns(*pairs[1:])
    chat.button("Remove").first.click()
    chat.button("Undo").click()
    chat.expect_turns(*pairs[1:])
    chat.button("Undo").click()
    chat.reload().expect_turns(*pairs)


@pytest.mark.parametrize("device", [{}, PHONE], ids=["mouse", "touch"])
def test_a_double_click_on_send_or_stop_is_one_action(visit, smol, device):
    chat = visit(smol.address, **device).connected()

    def press_twice(name):
        if not device:
            return chat.button(name).dblclick()
        box = chat.button(name).bounding_box()
        for _ in range(2):
            chat.page.touchscreen.tap(box["x"] + 20, box["y"] + 20)
        return None

    chat.extra_fields = ENDLESS
    chat.box.fill("Tell a story.")
    press_twice("Send")
    chat.page.wait_for_function("() => document.querySelector('.answer').textContent.length > 200")
    chat.box.fill("A draft")
    press_twice("Stop")
    expect(chat.facts).to_contain_text("Stopped")
    expect(chat.box).to_have_value("A draft")
    assert len(chat.requests) == chat.turns.count() == 1


def test_a_held_enter_on_stop_does_not_send_the_draft(chat):
    chat.send("Tell a story.", **ENDLESS)
    chat.box.fill("A draft")
    chat.button("Stop").focus()
    for _ in range(3):
        chat.page.keyboard.down("Enter")
    expect(chat.facts).to_contain_text("Stopped")
    expect(chat.box).to_have_value("A draft")
