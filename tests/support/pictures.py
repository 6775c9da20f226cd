"""Images for conversations, and a check that each of them reaches the prompt in its place."""

import io
import itertools
import re

from PIL import Image, ImageDraw, ImageFont

from openllm.text.images.picture import Picture
from openllm.text.templates.conversation import Conversation
from openllm.text.templates.fitting import probe_messages
from openllm.text.templates.template import PROBE_TOOLS


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def shade(level, size=(8, 8)):
    return png(Image.new("L", size, level))


def drawn_word(word, ground="white"):
    image = Image.new("RGBA", (480, 200), ground)
    ImageDraw.Draw(image).text((240, 100), word, "black", ImageFont.load_default(96), anchor="mm")
    return image


def turn(*pieces, role="user", **fields):
    """Whatever is not a text is an image."""
    parts = [
        {"type": "text", "text": each} if type(each) is str else {"type": "image", "image": each} for each in pieces
    ]
    return {"role": role, "content": parts, **fields}


def check_that_no_image_is_lost(chat_format, shape, rng):
    """Images go into any turns of a conversation of this shape, each after a text that names it."""
    placeholder, numbers, pictures = chat_format.image_placeholder(), itertools.count(), []
    messages = probe_messages(shape)
    for place in rng.choices(range(len(messages)), k=rng.randint(1, 4)):
        pictures.append(Picture(shade(number := next(numbers))))
        content = messages[place]["content"]
        parts = turn(content)["content"] if isinstance(content, str) else content
        messages[place] = {**messages[place], "content": parts + turn(f"86753{number}", pictures[-1])["content"]}
    prompt = chat_format.render(Conversation.read(messages, tools=PROBE_TOOLS if "1" in shape else None))
    assert prompt.count(placeholder) == len(pictures)
    # A template may write the text beside a call after the call's result, and its images then stay in our order.
    beside_calls = re.findall(r"86753(\d)", str([each["content"] for each in messages if "tool_calls" in each]))
    shown = [str(pictures.index(picture)) for picture in prompt.pictures]
    named = re.findall(r"86753(\d)", prompt)
    assert sorted(shown) == sorted(named) == [str(number) for number in range(len(pictures))]
    assert [each for each in shown if each not in beside_calls] == [each for each in named if each not in beside_calls]
    before = (re.findall(r"86753(\d)(?!\[image])", piece)[-1:] for piece in prompt.split(placeholder))
    assert all(names in ([], [number]) for names, number in zip(before, shown, strict=False))
    assert "\ue001" not in prompt
    assert all(text in prompt for text in re.findall(r"7301949\d\d", str([each["content"] for each in messages])))
