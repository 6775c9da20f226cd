"""The chat page, worked as a user works it."""

import json

from playwright.sync_api import expect

KEY = "clé secrète"
COMPLETIONS = "**/v1/chat/completions"
ENDLESS = {"ignore_eos": True, "max_tokens": 7000}
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}
COPY = """([png, texts]) => navigator.clipboard.write([
    new ClipboardItem({ "image/png": new Blob([new Uint8Array(png)], { type: "image/png" }), ...texts }),
])"""


def exactly(reply):
    return {"structured_outputs": {"choice": [reply]}}


def user(content):
    return {"role": "user", "content": content}


class ChatPage:
    def __init__(self, page, address, faults=None):
        self.page = page
        self.box = page.get_by_role("textbox", name="Message")
        self.turns = page.locator(".turn")
        self.answer = self.turns.last.locator(".answer")
        self.facts = self.turns.last.locator(".facts")
        self.error = self.turns.last.get_by_role("alert")
        self.rows = page.locator("#sidebar .title")
        self.unsaved = page.locator("#unsaved")
        self.previews = page.get_by_role("list", name="Attached images").locator("img")
        self.images = self.turns.locator(".images img")
        self.requests = []
        """The body of each chat request, as the page sent it."""
        self.extra_fields = {}
        """Added to each of them on its way, to make a small model say what a test needs."""
        self.faults = [] if faults is None else faults
        self._address = address
        page.route(COMPLETIONS, self._pass_on)
        page.on("pageerror", lambda error: self.faults.append(error.message))
        page.on("console", self._note_violation)
        page.on("request", self._note_stray)
        page.goto(address)

    def _pass_on(self, route):
        self.requests.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(self.requests[-1] | self.extra_fields))

    def _note_violation(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def _note_stray(self, request):
        if not request.url.removeprefix("blob:").startswith(self._address):
            self.faults.append(f"a request for {request.url}")

    def connected(self):
        expect(self.page.locator("#model-name")).not_to_be_empty()
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def another_tab(self):
        """A new tab of the same browser. Its faults count as this one's."""
        return ChatPage(self.page.context.new_page(), self._address, self.faults).connected()

    def reload(self):
        self.page.reload()
        return self.connected()

    def keep(self, is_kept=True):
        self.page.get_by_label("Keep in this browser").set_checked(is_kept)

    def options(self, title):
        self.button(f"Rename, export or delete {title}").click()
        return self

    def stored(self, area):
        return self.page.evaluate(f"JSON.stringify({area})")

    def expect_turns(self, *pairs):
        """The page shows just these messages and replies."""
        expect(self.turns.locator(".prompt, .answer")).to_have_text([text for pair in pairs for text in pair])

    def give_key(self, key):
        self.page.get_by_role("textbox", name="API key").fill(key)
        self.page.keyboard.press("Enter")
        return self

    def set(self, settings):
        self.button("Settings").click()
        for label, value in settings.items():
            self.page.get_by_label(label).fill(str(value))
        self.button("Done").click()

    def send(self, text, **extra_fields):
        self.extra_fields = extra_fields
        self.box.fill(text)
        self.button("Send").click()

    def wait(self):
        expect(self.turns.last).to_have_attribute("aria-busy", "false")

    def ask(self, text, **extra_fields):
        self.send(text, **extra_fields)
        self.wait()

    def hear(self, reply, message="Say it."):
        """Have the model stream exactly this."""
        self.ask(message, **exactly(reply))
        expect(self.error).to_be_hidden()

    def attach(self, *paths):
        with self.page.expect_file_chooser() as chooser:
            self.button("Attach images").click()
        chooser.value.set_files(paths)
        return self

    def paste(self, png, text=None, html=None):
        """Through the browser's real clipboard."""
        texts = {kind: value for kind, value in {"text/plain": text, "text/html": html}.items() if value}
        self.page.evaluate(COPY, [list(png.read_bytes()), texts])
        self.page.keyboard.press("ControlOrMeta+V")

    def drag(self, paths, *steps):
        """Files from the desktop. A step is "dragEnter", "dragOver", "drop" or "dragCancel"."""
        session = self.page.context.new_cdp_session(self.page)
        data = {"items": [], "files": [str(path) for path in paths], "dragOperationsMask": 1}
        for step in steps:
            session.send("Input.dispatchDragEvent", {"type": step, "x": 600, "y": 200, "data": data})

    def drop(self, *paths):
        self.drag(paths, "dragEnter", "dragOver", "drop")

    def exported(self, title, button):
        with self.page.expect_download() as download:
            self.options(title).button(button).click()
        return download.value.suggested_filename, download.value.path().read_text(encoding="utf-8")

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")
