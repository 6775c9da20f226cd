"""The real model that sees, made cheap enough for tests, and one picture for it, which a process then encodes once."""

import base64
import json
import random
from pathlib import Path

import pytest

from openllm_core.exceptions import UnsupportedError, ValidationError
from tests.support.models import SMOLVLM, checkpoint
from tests.support.pictures import drawn_word, png, shade, turn
from tests.support.server import ServerProcess


def one_tile_smolvlm(folder):
    """A copy whose processor makes one tile of an image, where the original makes up to 17."""
    folder.mkdir(parents=True)
    for file in Path(checkpoint(SMOLVLM)).iterdir():
        if file.name == "preprocessor_config.json":
            (folder / file.name).write_text(json.dumps(json.loads(file.read_text()) | {"do_image_splitting": False}))
        elif file.is_file():
            (folder / file.name).symlink_to(file.resolve())
    return folder


WORD = "HELLO"
QUESTION = "What word is in the picture?"
GREEDY = {"temperature": 0, "max_new_tokens": 12}
CHAT = "/v1/chat/completions"

SIGN = png(drawn_word(WORD))


def encoded(data):
    return base64.b64encode(data).decode()


DATA = encoded(SIGN)
URL = f"data:image/png;base64,{DATA}"


def says_it(text):
    return WORD.lower() in text.lower()


def heavy(num_bytes):
    """A small image in a file as large as a photo's."""
    return shade(0) + random.Random(0).randbytes(num_bytes)


def asking(*parts, text="text"):
    return [{"role": "user", "content": [*parts, {"type": text, "text": QUESTION}]}]


def chat_body(*urls):
    return {"messages": asking(*({"type": "image_url", "image_url": {"url": url}} for url in urls))}


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return str(one_tile_smolvlm(tmp_path_factory.mktemp("models") / "smolvlm"))


@pytest.fixture(scope="module")
def sign(tmp_path_factory):
    (path := tmp_path_factory.mktemp("pictures") / "my sign.png").write_bytes(SIGN)
    return path


@pytest.fixture(scope="module")
def seer(smolvlm):
    with ServerProcess(smolvlm, served_model_name=["seer"], max_images=5, **GREEDY) as process:
        yield process


def check_our_client(client, sign):
    assert client.metadata.supports_images
    text = client.chat([turn(sign, QUESTION)]).text
    assert says_it(text)
    for messages in ([turn(SIGN, QUESTION)], chat_body(URL)["messages"]):
        assert "".join(delta.text for delta in client.chat_iterator(messages)) == text
    assert client.chat([{"role": "user", "content": QUESTION, "images": [drawn_word(WORD)]}]).text == text
    assert client.helpers.messages([turn("a", heavy(12_000_000), "b", SIGN)]).count("<image>") == 2
    with pytest.raises(UnsupportedError, match="opens no path"):
        client.chat([turn(QUESTION) | {"images": [str(sign)]}])
    with pytest.raises(ValidationError, match="Cannot read the image"):
        client.chat([turn(sign.with_name("missing.png"))])
