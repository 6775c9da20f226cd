import html
import re

import pytest
from playwright.sync_api import Error, expect

from tests.full.page.driver import KEY, PHONE
from tests.support.puppet import END, THOUGHT, saying

CODE = 'if a < b:\n\tprint("&amp;")'
DOCUMENT = f"""\
# Title

**Bold**, *slanted*, ~~gone~~, `<b>&lt;`, R&amp;D &#38;lt; \\*, a [link][home].

3. three
   - inner
4. four

- [x] done

> Quoted

| Left | Right |
|---|--:|
| a<br>b | 2 |

```python
{CODE}
```

[home]: https://example.com/?a=1&amp;b=2"""

MARKUP = [
    "<script>window.ran = true</script>",
    "Look: <img src=x onerror='window.ran = true'> <a href='javascript:void(window.ran = true)'>here</a>",
    "<svg onload='window.ran = true'><style>body { display: none }</style></svg>",
    "<iframe srcdoc='<script>parent.ran = true</script>'></iframe>",
]
SHOW = """async (sources) => {
    const { showMarkdown } = await import("./chat/markdown.js");
    const container = document.createElement("div");
    return sources.map((source) => (showMarkdown(container, source), container.innerHTML));
}"""


TEXTS = """async (sources) => {
    const { showMarkdown } = await import("./chat/markdown.js");
    const container = document.createElement("div");
    return sources.map((source) => (showMarkdown(container, source), container.textContent));
}"""
AS_WRITTEN = [
    "2*3*4",
    "3~4 days, or 5~6",
    "86400.",
    "007. Bond",
    "x**2 + y**2 = 2**10",
    "(a+b)*(c+d)*e",
    "π*r*r, or 5*.5*3",
    "2*-3*4",
    "~5, not 6~",
    "SELECT *a, 2*3",
    "__init__",
    "steps[0](2)",
    "steps[0](a/b)",
    "[1]: 42",
    "[Answer]: N/A",
    "+ 30",
    "| a | b |\n|-|-|\n| |x| | 7 |",
]


@pytest.fixture
def chat(shared_chat):
    """These tests change no setting, so one page serves them all."""
    shared_chat.button("New chat").click()
    return shared_chat


def test_a_streamed_document_is_rendered(chat):
    chat.hear(DOCUMENT)
    texts = {
        "h3": ["Title"],
        "strong": ["Bold"],
        "em": ["slanted"],
        "del": ["gone"],
        "p code": ["<b>&lt;"],
        "ol[start='3'] > li > ul > li": ["inner"],
        "li:has(> input:checked:disabled)": ["done"],
        "blockquote": ["Quoted"],
        "th": ["Left", "Right"],
        "td:has(br)": ["ab"],
        "td.right": ["2"],
        "figcaption span": ["python"],
        "pre .hljs-keyword": ["if"],
        "pre .hljs-string": ['"&amp;"'],
        "pre": [CODE],
        "a[href='https://example.com/?a=1&b=2'][rel='noopener noreferrer']": ["link"],
    }
    assert {selector: chat.answer.locator(selector).all_text_contents() for selector in texts} == texts
    expect(chat.answer).to_contain_text("R&D &lt; *, a link.")


def test_numbers_and_sums_stay_as_written(chat):
    assert [text.strip() for text in chat.page.evaluate(TEXTS, AS_WRITTEN)] == AS_WRITTEN


def test_real_emphasis_is_still_styled_beside_them(chat):
    sources = ["**2*3*4** is *24*.", "**B**old, (*so*), ~~5~~ 6", "共3**个**"]
    assert chat.page.evaluate(TEXTS, sources) == ["2*3*4 is 24.", "Bold, (so), 5 6", "共3个"]


def test_a_list_keeps_its_numbers_and_none_is_off_a_phones_screen(visit, smol):
    chat = visit(smol.address, **PHONE).connected()
    chat.hear("3. a\n7. b\n86400. c")
    items = chat.answer.locator("li")
    assert [items.nth(index).get_attribute("value") for index in range(2)] == ["3", "7"]
    expect(items.last).to_have_text("86400. c")
    assert items.last.bounding_box()["x"] >= 0


def test_colouring_changes_no_character_in_any_language(chat):
    listing = "\n".join([*MARKUP, CODE, "</span><span class=\"x\">'&#x27;' /* 😀 */ `${a}` # \\"])
    languages = chat.page.evaluate("import('./chat/vendor/highlight.min.js').then((m) => m.default.listLanguages())")
    languages += ["PY", "unheard-of", "constructor", "__proto__"]
    sources = [f"````{language}\n{listing}\n````" for language in languages]
    assert chat.page.evaluate(TEXTS, sources) == [f"{language}Copy{listing}" for language in languages]
    tags = set(re.findall(r"<(\w+)", "".join(chat.page.evaluate(SHOW, sources))))
    assert tags == {"figure", "figcaption", "span", "button", "pre", "code"}


def test_drawing_piece_by_piece_equals_drawing_at_once(chat):
    beginnings = [DOCUMENT[:length] for length in range(len(DOCUMENT) + 1)]
    afresh = chat.page.evaluate(SHOW, [source for beginning in beginnings for source in ("", beginning)])[1::2]
    assert chat.page.evaluate(SHOW, beginnings) == afresh


def test_a_selection_survives_more_text(chat):
    selected = chat.page.evaluate("""async () => {
        const { showMarkdown } = await import("./chat/markdown.js");
        const container = document.querySelector("#turns");
        showMarkdown(container, "One two");
        const text = container.firstChild.firstChild;
        getSelection().setBaseAndExtent(text, 0, text, 3);
        showMarkdown(container, "One two three\\n\\nFour");
        return String(getSelection());
    }""")
    assert selected == "One"


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_code_and_the_whole_reply_are_copied_exactly(visit, smol, has_clipboard_api):
    hide = "window.realClipboard = navigator.clipboard; delete Navigator.prototype.clipboard;"
    chat = visit(smol.address, before="window.realClipboard = navigator.clipboard" if has_clipboard_api else hide)
    reply = f"Run this ({has_clipboard_api}):\n\n```\n{CODE} # {has_clipboard_api}\n```"
    chat.hear(reply)
    for place, text in [(".code", f"{CODE} # {has_clipboard_api}"), (".foot", reply)]:
        button = chat.page.locator(f"{place} .copy")
        button.click()
        expect(button).to_have_text("Copied")
        expect(button).to_be_focused()
        assert chat.page.evaluate("realClipboard.readText()") == text


def test_html_stays_text_in_a_message_and_in_a_reply(chat):
    text = "\n\n".join(MARKUP)
    chat.ask(text, structured_outputs={"choice": [text]})
    assert chat.answer.locator("*").all_text_contents() == MARKUP
    assert chat.answer.locator(":not(p)").count() == chat.page.locator(".prompt *").count() == 0
    assert chat.page.locator(".prompt").text_content() == text
    assert chat.page.evaluate("window.ran") is None


@pytest.mark.parametrize(
    "address",
    [
        "javascript:alert(1)",
        "JaVaScRiPt:alert(1)",
        "java&#9;script:alert(1)",
        "data:text/html,x",
        "/metrics",
        "http://[",
    ],
)
def test_only_web_and_mail_addresses_become_links(chat, address):
    sources = [f"[text]({address})", f"![text]({address})"]
    assert chat.page.evaluate(SHOW, sources) == [f'<p dir="auto">{html.escape(source)}</p>' for source in sources]


def test_a_list_of_sources_and_the_first_line_of_a_code_block_are_shown(chat):
    sources = "[1]: https://example.com/a\n[1]: https://example.com/b"
    assert chat.page.evaluate(TEXTS, [sources, "```ls -la\nx"]) == [sources.replace("\n", ""), "ls -laCopyx"]
    assert chat.page.evaluate(SHOW, [sources])[0].count("<a ") == 2


def test_an_image_is_a_link_and_is_not_loaded(chat, smol):
    chat.hear(f"![A chart]({smol.address}/livez?secret)")
    expect(chat.answer.get_by_role("link")).to_have_text("Image: A chart")
    assert chat.page.evaluate("performance.getEntries().filter(({ name }) => name.includes('secret'))") == []


def test_the_browser_itself_refuses_to_parse_html(chat):
    with pytest.raises(Error, match="TrustedHTML"):
        chat.page.evaluate("document.body.innerHTML = '<b>'")


def test_endless_nesting_falls_back_to_plain_text(chat):
    assert chat.page.evaluate(SHOW, [">" * 20_000]) == [f'<p class="verbatim">{"&gt;" * 20_000}</p>']


def test_thinking_stands_apart_and_folds_when_the_answer_comes(visit, puppet):
    chat = visit(puppet.address).give_key(KEY).connected()
    thinking = chat.turns.last.locator(".thinking .markdown")
    chat.ask("a", **saying(*THOUGHT, "Sure", END))
    expect(chat.answer).to_have_text("Sure")
    expect(thinking).to_be_hidden()
    chat.page.get_by_text("Thinking", exact=True).click()
    expect(thinking).to_be_visible()
    expect(thinking).to_have_text("Hmm")

    chat.button("Settings").click()
    chat.page.get_by_label("Thinking effort").select_option("Low")
    chat.button("Done").click()
    chat.ask("a", **saying(*THOUGHT), max_tokens=2)
    expect(thinking).to_be_visible()
    assert chat.requests[-1]["reasoning_effort"] == "low"
    assert chat.requests[-1]["messages"][1] == {"role": "assistant", "content": "Sure"}
