"""Images: the ways in, what is sent, what is refused, and how they are stored."""

import base64
import json
import random
import shutil

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.full.page.catalogs import serving
from tests.full.page.driver import COMPLETIONS, PHONE, exactly, user
from tests.support.models import checkpoint
from tests.support.pictures import drawn_word
from tests.support.puppet import END, saying

QUESTION = "What word is written in this image?"
MAX_IMAGES, MAX_BYTES, MAX_PIXELS = 4, 10 * 2**20, 20_000_000
DAY_MS = 24 * 3600 * 1000
STORED = """async () => {
    const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
    const database = await result(indexedDB.open("openllm:v1:/chat:images"));
    const boxes = await result(database.transaction("bytes").objectStore("bytes").getAll());
    database.close();
    return boxes.map((box) => String.fromCharCode(...box.slice(0, 200)));
}"""


def one_tile_smolvlm(folder):
    """Its 17 tiles would take a minute for each image."""
    folder.mkdir()
    for file in checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct").glob("*.*"):
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"do_image_splitting": False}))
        else:
            (folder / file.name).symlink_to(file)
    return folder


@pytest.fixture(scope="module")
def catalog(tmp_path_factory, puppet_folder):
    folder = tmp_path_factory.mktemp("catalog")
    models = {
        "seer": {"model_id": str(one_tile_smolvlm(folder / "seer")), "temperature": 0, "max_new_tokens": 8},
        "blind": {"model_id": puppet_folder},
    }
    caps = {"max_images": MAX_IMAGES, "max_image_bytes": MAX_BYTES, "max_image_pixels": MAX_PIXELS}
    with serving(folder, models, **caps) as process:
        process.http.post("/v1/models/load", json={"model": "seer"}).raise_for_status()
        yield process


@pytest.fixture
def chat(visit, catalog):
    return choose(visit(catalog.address).connected(), "seer")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name in ["hello.png", "tiger.jpg", "water.webp", "music.png"]:
        drawn_word(name.split(".")[0].upper()).convert("RGB").save(folder / name)
    # As large as a phone's, and more than local storage holds.
    Image.frombytes("RGB", (1600, 1200), random.Random(0).randbytes(1600 * 1200 * 3)).save(folder / "photo.png")
    return folder


def choose(chat, model):
    chat.page.get_by_label("Model or adapter").select_option(model)
    return chat


def url_of(path):
    with Image.open(path) as image:
        return f"data:{image.get_format_mimetype()};base64,{base64.b64encode(path.read_bytes()).decode()}"


def showing(*paths, text=None):
    parts = [{"type": "image_url", "image_url": {"url": url_of(path)}} for path in paths]
    return user([*parts, {"type": "text", "text": text}] if text else parts)


def expect_shown(pictures, *names):
    """The browser has really drawn them."""
    expect(pictures).to_have_count(len(names))
    for index, name in enumerate(names):
        expect(pictures.nth(index)).to_have_attribute("alt", name)
        expect(pictures.nth(index)).not_to_have_js_property("naturalWidth", 0)


def expect_stored(chat, count):
    for _ in range(600):
        if len(boxes := chat.page.evaluate(STORED)) == count:
            return boxes
        chat.page.wait_for_timeout(50)
    return pytest.fail(f"{len(boxes)} images are stored, not {count}")


def attached(chat, *paths):
    count = chat.previews.count()
    expect(chat.attach(*paths).previews).to_have_count(count + len(paths))
    return chat


def alert(chat):
    return chat.page.locator("body > footer").get_by_role("alert")


@pytest.mark.parametrize(("way", "name"), [("attach", "hello.png"), ("paste", "music.png"), ("drop", "tiger.jpg")])
def test_the_model_reads_the_word(chat, files, way, name):
    getattr(chat, way)(files / name)
    expect(chat.previews).to_have_count(1)
    chat.ask(QUESTION)
    expect(chat.answer).to_contain_text(name.split(".")[0], ignore_case=True)
    expect(chat.images).to_have_count(1)
    expect(chat.previews).to_have_count(0)
    if way != "paste":  # The clipboard encodes an image anew.
        assert chat.requests[0]["messages"] == [showing(files / name, text=QUESTION)]


def test_an_image_alone_is_a_message_by_keyboard(chat, files):
    keyboard = chat.page.keyboard
    chat.box.focus()
    keyboard.press("Shift+Tab")
    with chat.page.expect_file_chooser() as chooser:
        expect(chat.button("Attach images")).to_be_focused()  # Meanwhile Playwright begins to intercept the chooser.
        keyboard.press("Enter")
    chooser.value.set_files([files / "tiger.jpg", files / "hello.png"])
    expect(chat.page.get_by_role("status")).to_have_text("Attached tiger.jpg, hello.png.")
    expect(chat.box).to_be_focused()
    for key in ["Shift+Tab"] * 4:
        keyboard.press(key)
    expect(chat.button("Remove tiger.jpg")).to_be_focused()
    keyboard.press("Enter")
    chat.extra_fields = exactly("One")
    keyboard.press("Enter")
    expect(chat.answer).to_have_text("One")
    assert chat.requests[0]["messages"] == [showing(files / "hello.png")]
    expect(chat.rows).to_have_text(["hello.png"])
    expect(chat.turns.locator(".prompt")).to_be_hidden()

    chat.turns.get_by_role("button", name="hello.png").press("Enter")
    expect_shown(chat.page.get_by_role("dialog", name="hello.png").locator("img"), "hello.png")
    keyboard.press("Escape")
    expect(chat.turns.get_by_role("button", name="hello.png")).to_be_focused()


def test_on_a_phone_images_fit_the_screen(visit, catalog, files, tmp_path):
    Image.new("RGB", (4000, 100), "teal").save(panorama := tmp_path / f"{'w' * 90}.gif")
    chat = choose(visit(catalog.address, **PHONE).connected(), "blind")
    assert chat.button("Attach images").bounding_box()["height"] >= 44
    attached(chat, panorama, *[files / "hello.png"] * 5)
    chat.button(panorama.name).tap()
    widths = "(all) => all.map((node) => node.scrollWidth)"
    assert max(chat.page.locator("html, #viewer").evaluate_all(widths)) <= PHONE["viewport"]["width"]
    chat.button("Close").tap()
    chat.button(f"Remove {panorama.name}").tap()
    expect(chat.previews).to_have_count(5)


def test_text_that_comes_with_a_picture_of_itself_is_pasted_as_text(chat, files):
    chat.paste(files / "hello.png", "a\tb\n1\t2", "<table><tr><td>a<td>b<tr><td>1<td>2</table>")
    expect(chat.box).to_have_value("a\tb\n1\t2")
    expect(chat.previews).to_have_count(0)
    chat.button("Attach it").click()
    expect_shown(chat.previews, "image.png")

    chat.box.fill("")
    for count, name in enumerate(["https://example.com/a.png", "/home/me/image.png"], 2):
        chat.paste(files / "hello.png", name)
        expect(chat.previews).to_have_count(count)
    expect(chat.box).to_have_value("")
    chat.paste(files / "hello.png", "https://example.com", "<table><tr><td>https://example.com</table>")
    expect(chat.box).to_have_value("https://example.com")


def test_enter_waits_for_an_image_that_is_still_being_read(visit, catalog, files):
    gate = """const gate = new Promise((resolve) => (window.openGate = resolve)), read = Blob.prototype.arrayBuffer;
        Blob.prototype.arrayBuffer = function () { return gate.then(() => read.call(this)); };"""
    chat = choose(visit(catalog.address, before=gate).connected(), "seer")
    chat.attach(files / "hello.png").send("First", **exactly("One"))
    chat.box.press("Enter")
    chat.page.evaluate("openGate()")
    chat.expect_turns(("First", "One"))
    assert [request["messages"] for request in chat.requests] == [[showing(files / "hello.png", text="First")]]


def test_the_place_to_drop_shows_only_during_a_drag(chat, files):
    zone = chat.page.get_by_text("Drop images to attach them")
    chat.drag([files / "hello.png"], "dragEnter", "dragOver")
    expect(zone).to_be_visible()
    chat.drag([files / "hello.png"], "drop")
    expect(zone).to_be_hidden()


def test_what_is_no_image_is_named_and_the_rest_attached(chat, files, tmp_path):
    refused = {
        "IMG_1.jpg": (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "is a HEIC photo"),
        "logo.svg": (b'<?xml version="1.0"?><svg xmlns="http://www.w3.org/2000/svg"/>', "is an SVG drawing"),
        "paper.pdf": (b"%PDF-1.7\n", "is a PDF"),
        "<b>notes.png": (b"Only text", "is not a PNG, JPEG, WebP or GIF"),
        "nothing.png": (b"", "is empty"),
        "cut.png": ((files / "hello.png").read_bytes()[:20], "is damaged"),
    }
    for name, (data, _) in refused.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "album").mkdir()
    misnamed = shutil.copy(files / "water.webp", tmp_path / "<img src=x> é.txt")
    chat.box.fill("Mine")
    chat.drop(*(tmp_path / name for name in [*refused, "album"]), misnamed)
    for name, (_, reason) in refused.items():
        expect(alert(chat)).to_contain_text(f"“{name}” {reason}")
    expect(alert(chat)).to_contain_text("a folder")
    expect_shown(chat.previews, misnamed.name)
    expect(chat.box).to_have_value("Mine")
    chat.hear("One", "Mine")
    assert chat.requests[0]["messages"] == [showing(files / "water.webp", text="Mine")]
    expect(alert(chat)).to_have_count(0)


def test_an_image_that_the_server_refuses_can_be_taken_out(chat, files, tmp_path):
    (tmp_path / "half.png").write_bytes((files / "photo.png").read_bytes()[:100_000])
    attached(chat, tmp_path / "half.png").ask("First")
    expect(chat.error).to_contain_text("Take an image out with “Edit”")
    chat.button("Edit").click()
    chat.button("Remove half.png").click()
    chat.send("First", **exactly("One"))
    chat.expect_turns(("First", "One"))
    expect(chat.images).to_have_count(0)


def test_the_servers_caps_are_told_before_anything_is_sent(chat, files, tmp_path):
    Image.new("1", (5000, 5000)).save(tmp_path / "giant.png")
    attached(chat, tmp_path / "giant.png").send("Mine")
    expect(alert(chat)).to_contain_text("“giant.png” has 25,000,000 pixels, and this server takes 20,000,000.")
    expect(chat.page.get_by_role("status")).to_contain_text("Not sent.")
    chat.button("Remove giant.png").click()
    attached(chat, files / "photo.png", files / "photo.png")
    expect(alert(chat)).to_contain_text("MiB of images, and this server takes 10. Remove some.")
    expect(chat.box).to_have_value("Mine")
    assert chat.requests == []

    chat.button("New chat").click()
    attached(chat, files / "hello.png").hear("One", "First")
    attached(chat, *[files / "hello.png"] * MAX_IMAGES)
    expect(alert(chat)).to_contain_text("This conversation would have 5 images, and this server takes 4.")
    chat.button("Remove hello.png").first.click()
    expect(alert(chat)).to_have_count(0)


def test_a_model_that_does_not_see_is_named_and_loses_no_image(chat, files):
    hello = files / "hello.png"
    expect(chat.page.locator("#model option")).to_have_text(["seer (sees images)", "blind"])
    attached(choose(chat, "blind"), hello).send("First")
    expect(alert(chat)).to_contain_text("blind cannot see images. Remove the image, or choose a model in the top bar")
    choose(chat, "seer").hear("One", "First")
    assert [request["messages"] for request in chat.requests] == [[showing(hello, text="First")]]

    choose(chat, "blind").button("Retry").click()
    expect(chat.error).to_contain_text("blind cannot see images")
    chat.expect_turns(("First", "One"))
    expect(alert(chat)).to_have_text("blind cannot see images, so it is sent only the text of this conversation.")
    chat.ask("a", **saying("Sure", END))
    expect(chat.facts).to_contain_text("Without 1 earlier image")
    assert chat.requests[-1]["messages"][0] == user("[An image, which is left out]\nFirst")
    choose(chat, "seer").hear("Three", "Third")
    assert chat.requests[-1]["messages"][0] == showing(hello, text="First")


def test_a_long_look_at_an_image_is_explained(chat, files):
    chat.page.route(COMPLETIONS, lambda route: None)
    attached(chat, files / "hello.png").send("First")
    expect(chat.turns.last.locator(".wait")).to_contain_text("can take a minute or more to read an image")


def test_drafts_edit_retry_and_undo_keep_their_images(chat, files):
    hello, tiger = files / "hello.png", files / "tiger.jpg"
    attached(chat, hello).hear("One", "First")
    attached(chat, files / "water.webp", files / "music.png").button("Remove water.webp").click()
    expect_stored(chat, 2)
    chat.button("Undo").click()
    chat.button("Edit").click()
    expect_shown(chat.previews, "hello.png")
    attached(chat, tiger).button("Remove hello.png").click()
    expect_stored(chat, 4)
    expect_shown(chat.reload().previews, "tiger.jpg")
    chat.button("Cancel edit").click()
    expect_shown(chat.previews, "water.webp", "music.png")
    chat.button("Undo").click()

    chat.send("First", **exactly("Two"))
    chat.expect_turns(("First", "Two"))
    expect_shown(chat.images, "tiger.jpg")
    expect_shown(chat.previews, "water.webp", "music.png")
    chat.button("Earlier version").click()
    chat.extra_fields = exactly("Three")
    chat.button("Retry").click()
    chat.expect_turns(("First", "Three"))
    sent = [request["messages"] for request in chat.requests]
    assert sent == [[showing(path, text="First")] for path in (hello, tiger, hello)]

    expect_stored(chat, 4)
    chat.reload().button("Remove").click()
    expect_stored(chat, 2)
    chat.button("Undo").click()
    expect_stored(chat, 4)
    chat.reload().button("Earlier version").click()
    expect_shown(chat.images, "tiger.jpg")


def test_exports_hold_the_images(chat, catalog, files, tmp_path):
    hello = shutil.copy(files / "hello.png", tmp_path / "a](b).png")
    attached(chat, hello).hear("One", "First")
    expect_stored(chat, 1)
    data = json.loads(chat.reload().exported("First", "Export JSON")[1])
    assert data["messages"] == [showing(hello, text="First"), {"role": "assistant", "content": "One"}]
    [[turn]] = data["turns"]
    [name] = turn["images"]
    assert data["images"] == {name: {"name": hello.name, "url": url_of(hello)}}
    request = {"model": "seer", "messages": [*data["messages"], user("More")], "max_tokens": 1}
    catalog.http.post("/v1/chat/completions", json=request).raise_for_status()
    _, markdown = chat.exported("First", "Export Markdown")
    assert f"## You\n\n![a\\](b).png][image-{name}]\n\n```text\nFirst\n```" in markdown
    assert markdown.endswith(f"\n\n[image-{name}]: {url_of(hello)}\n")


def test_a_photo_outlasts_a_reload_encrypted_and_is_sent_unchanged(chat, files):
    attached(chat, files / "photo.png")
    [box] = expect_stored(chat, 1)
    assert "PNG" not in box
    assert "photo.png" not in chat.stored("localStorage")
    expect_shown(chat.reload().previews, "photo.png")
    expect(chat.rows).to_have_text(["photo.png"])
    chat.hear("One", "First")
    assert chat.requests[0]["messages"] == [showing(files / "photo.png", text="First")]
    expect(chat.unsaved).to_be_hidden()


def test_tabs_share_kept_images_and_spare_each_others_own(chat, files):
    attached(chat, files / "hello.png").hear("One", "First")
    other = attached(chat.another_tab(), files / "tiger.jpg")
    expect_stored(other, 2)
    chat.keep()
    other.button("First").click()
    expect_shown(other.images, "hello.png")
    chat.page.close()
    later = other.another_tab()
    later.button("First").click()
    expect_shown(later.images, "hello.png")

    later.keep(False)
    expect(other.page.get_by_label("Keep in this browser")).not_to_be_checked()
    later.options("First").button("Delete").click()
    later.reload()
    expect_shown(other.reload().images, "hello.png")
    other.options("First").button("Delete").click()
    expect_stored(other, 1)
    other.reload().button("tiger.jpg").click()
    expect_shown(other.previews, "tiger.jpg")


def test_a_duplicated_tab_has_its_own_hold_on_an_image(chat, files):
    expect_stored(attached(chat, files / "hello.png"), 1)
    with chat.reload().page.expect_popup() as popup:
        chat.page.evaluate("void open(location)")  # Like Duplicate, it copies the session storage.
    twin = popup.value
    twin.get_by_role("button", name="Remove hello.png").click()
    twin.locator("#picker").set_input_files([files / "tiger.jpg", files / "water.webp"])
    expect_stored(chat, 3)
    expect_shown(chat.reload().previews, "hello.png")


def test_a_closed_tabs_images_go_after_a_month_and_kept_ones_stay(chat, files):
    chat.keep()
    attached(chat, files / "hello.png").hear("One", "First")
    expect_stored(attached(chat, files / "tiger.jpg"), 2)
    other = chat.another_tab()
    chat.page.close()
    now = other.page.evaluate("Date.now()")
    other.page.clock.set_system_time((now + 29 * DAY_MS) / 1000)
    expect_stored(attached(other.reload(), files / "water.webp"), 3)
    other.page.clock.set_system_time((now + 60 * DAY_MS) / 1000)
    expect_stored(other.reload(), 2)
    expect_shown(other.previews, "water.webp")
    other.button("First").click()
    expect_shown(other.images, "hello.png")


def test_a_full_store_is_told_and_a_delete_cures_it(chat, catalog, files):
    quota = {"origin": catalog.address, "quotaSize": 9 * 2**20}
    chat.page.context.new_cdp_session(chat.page).send("Storage.overrideQuotaForOrigin", quota)
    expect_stored(attached(chat, files / "photo.png"), 1)
    chat.box.fill("Bulk")
    chat.button("New chat").click()
    attached(chat, files / "photo.png")
    expect(chat.unsaved).to_contain_text("no room for an image, so a reload will lose it")
    chat.options("Bulk").button("Delete").click()
    expect(chat.unsaved).to_be_hidden()
    expect_shown(chat.reload().previews, "photo.png")


def test_with_the_store_refused_images_are_sent_and_their_loss_is_told(visit, catalog, files):
    refusal = "IDBFactory.prototype.open = () => { throw new DOMException('', 'SecurityError'); };"
    chat = choose(visit(catalog.address, before=refusal).connected(), "seer")
    expect(chat.unsaved).to_be_hidden()
    attached(chat, files / "hello.png").hear("One", "First")
    expect(chat.unsaved).to_contain_text("does not let the page save images")
    assert chat.requests[0]["messages"] == [showing(files / "hello.png", text="First")]

    expect(chat.reload().turns.get_by_text("hello.png No longer in this browser")).to_be_visible()
    chat.button("Retry").click()
    expect(chat.error).to_contain_text("This browser no longer has “hello.png”")
    chat.hear("Two", "Second")
    expect(chat.facts).to_contain_text("Without 1 earlier image")
    assert "No longer in this browser: hello.png" in chat.exported("First", "Export Markdown")[1]


def test_what_was_stored_before_there_were_images_opens_whole(chat, files):
    turn = {"id": "t", "place": 1, "time": 1, "prompt": "Old", "model": "seer", "thinking": "", "answer": "Reply"}
    records = {
        "v1:/chat:open": "c",
        "v2:/chat:conversation/c/turn-t": {"time": 1, "value": turn | {"error": "", "end": "stop"}},
        "v2:/chat:draft/c/text": {"time": 1, "value": "Draft"},
        "v2:/chat:draft/c/edit": {"time": 1, "value": {"place": 1, "text": "Edited"}},
    }
    items = {f"openllm:{key}": json.dumps(value) for key, value in records.items()}
    chat.page.evaluate("(items) => { Object.assign(sessionStorage, items); }", items)
    chat.reload().expect_turns(("Old", "Reply"))
    expect(chat.box).to_have_value("Edited")
    attached(chat, files / "hello.png").send("First", **exactly("One"))
    chat.expect_turns(("First", "One"))
    expect(chat.box).to_have_value("Draft")
    expect(chat.page.get_by_role("group", name="Versions")).to_have_text("2 of 2")
