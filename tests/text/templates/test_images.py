"""Each image of a conversation reaches the prompt once, at a place where the template shows it."""

import random

import pytest

from openllm.text.image_spans import expanded, find_spans, pictures_of
from openllm.text.images.picture import ImageCaps, Picture
from openllm.text.templates import literal_text
from openllm.text.templates.chat_format import ChatFormat
from openllm.text.templates.content import pieces_in
from openllm.text.templates.conversation import Conversation
from openllm.text.truncation import shorten_chat
from openllm_core import UnsupportedError, ValidationError
from tests.support.pictures import check_that_no_image_is_lost, shade, turn

IMAGE = "<file_sep>"
PARTS = "{% for p in m.content %}{{ p.text if p.type == 'text' else '<file_sep>' if SHOWN }}{% endfor %}"
EITHER = "{% if m.content is string %}{{ m.content }}{% else %}" + PARTS + "{% endif %}"
CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"


def template(content, shown="true", calls=CALLS):
    return "{% for m in messages %}{{ m.role }}:" + content.replace("SHOWN", shown) + calls + ";{% endfor %}"


TEMPLATES = {
    "anywhere": template(EITHER),
    "only the user's": template(EITHER, "m.role == 'user'"),
    "only parts, and no tools": template(PARTS, calls=""),
    "only text": template("{{ m.content + '' }}"),
    "not before the last turn, but for the user's": template(EITHER, "m.role == 'user' or loop.length < 6"),
}
SHAPES = ["S U", "S S U A U U", "S A U S", "U C1 R1", "U A12 R2 R1 A U", "U C1 R1 U A U A", "U R1 C2 U"]
ONE, TWO = Picture(shade(1)), Picture(shade(2))
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "look"}}]}


@pytest.fixture
def format_of(vocabularies):
    def make(name, placeholder=IMAGE):
        chat_format = ChatFormat({"default": TEMPLATES[name]}, {}, vocabularies["byte-level"])
        chat_format.image_placeholder = lambda: placeholder
        return chat_format

    return make


def test_every_form_of_an_image_is_read_and_what_was_read_can_be_read_again():
    url = ONE.to_url()
    parts = [{"type": "image_url", "image_url": each} for each in (url, {"url": url, "detail": "low"})]
    parts += [{"type": "image", "url": url}, *turn(ONE.data, "a", "b", "")["content"]]
    messages = [{"role": "user", "content": parts}, {"role": "user", "content": "c", "images": [ONE.data]}]
    read = Conversation.read(messages).messages
    pieces = [[getattr(each, "digest", each) for each in pieces_in(message["content"])] for message in read]
    assert pieces == [[*[ONE.digest] * 4, "ab"], [ONE.digest, "c"]]
    assert Conversation.read(read).messages == read


def test_an_images_bytes_do_not_count_as_text():
    large = Picture(shade(1) + bytes(2**25))
    assert len(Conversation.read([turn(large.data), {"role": "user", "images": [large.to_url()]}]).pictures) == 2


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        ([turn(ONE), turn(ONE, b"never read")], "more than the limit of 2 images"),
        ([turn("a"), turn("b", b"no")], r"The image at messages\[1\]\.content\[1\] is not a PNG"),
        ([{"role": "user", "content": [{"type": "image", "path": "a.png"}]}], r"An image of messages\[0\]"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "must be a data URL"),
        ([{"role": "user", "content": 5, "images": [ONE]}], "A part of"),
    ],
)
def test_a_bad_image_is_named(messages, reason):
    with pytest.raises(ValidationError, match=reason):
        Conversation.read(messages, image_caps=ImageCaps(max_count=2))


def test_a_format_without_sight_refuses_images():
    with pytest.raises(UnsupportedError, match="only text"):
        ChatFormat({}, {}).render(Conversation.read([turn(ONE)]))


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_image_is_lost_in_any_turn(format_of, name):
    chat_format, rng = format_of(name), random.Random(0)
    for shape in SHAPES * 5:
        check_that_no_image_is_lost(chat_format, shape, rng)


def test_an_image_moves_only_if_the_template_would_drop_it(format_of):
    result = turn(TWO, role="tool", tool_call_id="1")
    conversation = Conversation.read([turn("a", ONE, role="system"), turn("b"), CALL, result])
    kept, moved = (format_of(name).render(conversation) for name in ("anywhere", "only the user's"))
    assert kept.startswith(f"system:a{IMAGE};user:b;")
    assert kept.endswith(f";tool:{IMAGE};")
    assert moved.startswith(f"system:a[image];user:{IMAGE}b;")
    assert moved.endswith(f";tool:[image];user:{IMAGE};")
    assert kept.pictures == moved.pictures == [ONE, TWO]


def test_images_follow_their_results_when_those_are_sorted(format_of):
    calls = {"role": "assistant", "tool_calls": [{"id": id_, "function": {"name": "look"}} for id_ in "12"]}
    results = [turn(picture, role="tool", tool_call_id=id_) for picture, id_ in ((TWO, "2"), (ONE, "1"))]
    assert format_of("anywhere").render(Conversation.read([turn("a"), calls, *results])).pictures == [ONE, TWO]


def test_images_are_told_apart_where_a_template_writes_a_result_before_its_call(vocabularies):
    order = "{% set turns = messages[:1] + messages[2:3] + messages[1:2] + messages[3:] if messages[1] is defined "
    order += "and messages[1].tool_calls else messages %}"
    source = order + TEMPLATES["anywhere"].replace("in messages", "in turns")
    chat_format = ChatFormat({"default": source}, {}, vocabularies["byte-level"])
    chat_format.image_placeholder = lambda: IMAGE
    messages = [turn("a"), turn("mine", ONE, **CALL), turn("result", TWO, role="tool", tool_call_id="1")]
    prompt = chat_format.render(Conversation.read(messages))
    assert prompt.startswith(f"user:a;tool:result{IMAGE};assistant:mine[image]")
    assert prompt.pictures == [TWO, ONE]


def test_a_prefill_follows_an_image_and_one_that_would_lose_its_own_is_refused(format_of):
    def render(*pieces):
        messages = [turn(ONE), turn(*pieces, role="assistant")]
        return format_of("only the user's").render(Conversation.read(messages, continue_final_message=True))

    assert render("It is") == f"user:{IMAGE};assistant:It is"
    with pytest.raises(ValidationError, match="places for 1 images, but the messages hold 2"):
        render(TWO, "It is")


def test_a_placeholder_from_a_templates_variable_is_refused(vocabularies):
    chat_format = ChatFormat({"default": "{{ mood }}" + TEMPLATES["anywhere"]}, {}, vocabularies["byte-level"])
    chat_format.image_placeholder = lambda: IMAGE
    with pytest.raises(ValidationError, match="places for 2 images"):
        chat_format.render(Conversation.read([turn(ONE)], chat_template_kwargs={"mood": IMAGE}))


@pytest.mark.parametrize("placeholder", [IMAGE, "<picture>"])
def test_a_text_that_spells_a_placeholder_or_a_mark_stays_text(format_of, vocabularies, placeholder):
    tokenizer, spelled = vocabularies["byte-level"], f"{placeholder}<\ue0010>"
    prompt = format_of("only text", placeholder).render(Conversation.read([turn(spelled, ONE, "<", TWO, spelled)]))
    whole = expanded(prompt, placeholder, ["<reponame>", "<filename>"])
    assert whole == f"user:{spelled}<reponame><<filename>{spelled};"
    assert pictures_of(whole) == ()
    token_ids = literal_text.encode(tokenizer, whole, add_special_tokens=False)
    assert tokenizer.decode(token_ids, skip_special_tokens=True) == f"user:{spelled}<{spelled};"


@pytest.mark.parametrize("edge", ["", "\n\n"])
def test_a_span_holds_its_images_tokens_and_its_placeholder_gives_back_the_templates_text(vocabularies, edge):
    """Gemma 3's line breaks around an image merge with those beside them."""
    tokenizer, rng = vocabularies["byte-level"], random.Random(0)
    run_id = tokenizer.token_id("<reponame>")
    for _ in range(100):
        counts = rng.choices(range(1, 4), k=rng.randint(1, 3))
        texts = [f"{edge}{IMAGE}{'<reponame>' * count}<filename>{edge}" for count in counts]
        prompt = IMAGE.join(rng.choices(["", "a", "a\n", "\nb c", " é ", "\n"], k=len(counts) + 1))
        token_ids = tokenizer.encode(expanded(prompt, IMAGE, texts), add_special_tokens=False)
        spans = find_spans(tokenizer, token_ids, IMAGE, texts)
        assert [token_ids[span.start : span.end].count(run_id) for span in spans] == counts
        for span in reversed(spans):
            token_ids[span.start : span.end] = span.placeholder
        assert tokenizer.decode(token_ids, skip_special_tokens=False) == prompt


def test_a_shortened_chat_loses_old_images_with_their_turns_and_keeps_the_last_ones_whole():
    def size_of(messages):
        pieces = (piece for message in messages for piece in pieces_in(message["content"]))
        return sum(len(piece) if isinstance(piece, str) else 10 for piece in pieces)

    messages = Conversation.read([turn(ONE), turn("a", role="assistant"), turn("bcd", TWO, "ef")]).messages
    assert shorten_chat(messages, size_of, 20, 21) == [messages[-1]]
    assert shorten_chat(messages, size_of, 13, 14) == [turn("d", TWO, "ef")]
    assert shorten_chat(messages, size_of, 5, 6) == [messages[-1]]
