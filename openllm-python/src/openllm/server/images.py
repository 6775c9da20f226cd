"""The images of a request, from the wire to the library. Only their data is taken: never a URL, a path or an id."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from openllm.server.limits import check_cap
from openllm.settings import ServerSettings
from openllm.text.images.picture import ImageCaps, Picture
from openllm.text.templates.messages import Message
from openllm_core.exceptions import UnsupportedError, ValidationError

_DATA_URL = re.compile(r"\s{0,64}data:", re.IGNORECASE)
_BASE64 = re.compile(r"\s{0,64}(iVBORw|[/_]9j[/_]|UklGR|R0lGOD|[\w+/\r\n-]{4096})")
"""The first letters of the four formats, or more letters than a path can have."""


class SentImage:
    """An image as it came. Nothing of it is read until its model and its caps are known."""

    def __init__(self, source: str | bytes) -> None:
        self._source = source
        self.size = len(source)
        """The most that it takes in memory."""

    @property
    def num_bytes(self) -> int:
        """Of its file, to within a few."""
        if isinstance(source := self._source, bytes):
            return len(source)
        return (self.size - source.find(",", 0, 256) - 1 - sum(map(source.count, "\r\n="))) * 3 // 4

    def open(self, caps: ImageCaps, name: str) -> Picture:
        """It then keeps the file's bytes. Requests that recall it are small, and must not each make a copy."""
        picture = _read(self._source, caps, name)
        self._source = picture.data
        return picture


def _read(source: str | bytes, caps: ImageCaps, name: str) -> Picture:
    if isinstance(source, bytes):
        return Picture(source, caps, name=name)
    if _DATA_URL.match(source):
        return Picture.from_url(source, caps, name=name)
    if _BASE64.match(source):
        return Picture.from_base64(source, caps, name=name)
    raise UnsupportedError(
        f"{name} is not the data of a PNG, JPEG, WebP or GIF file. This server fetches no URL, opens no path and "
        "knows no file's id: send the file itself, in base64.",
        param="messages",
    )


Piece = str | SentImage


def caps_of(settings: ServerSettings) -> ImageCaps:
    """Here `max_bytes` also holds for all the images of a request together."""
    return ImageCaps(
        max_count=settings.max_images, max_bytes=settings.max_image_bytes, max_pixels=settings.max_image_pixels
    )


def body_room(caps: ImageCaps) -> int:
    """What images may add to a body. Base64 takes a third more, and its line breaks and escapes a little."""
    return caps.max_bytes * 3 // 2 if caps.max_count else 0


def images_in(messages: Sequence[Message]) -> list[Any]:
    lists = (message["content"] for message in messages if isinstance(message.get("content"), list))
    return [part["image"] for parts in lists for part in parts if part["type"] == "image"]


def replace_images(messages: Sequence[Message], replace: Callable[[Any], object]) -> list[dict[str, Any]]:
    return [_with_parts(message, lambda image: {"type": "image", "image": replace(image)}) for message in messages]


def open_images(messages: Sequence[Message], caps: ImageCaps) -> Sequence[Message]:
    """Put a `Picture` for each `SentImage`. The cost follows their size, and no pixel is decoded."""
    images: list[SentImage] = images_in(messages)
    check_cap("messages", len(images), caps.max_count, " images (--max-images)")
    if (total := sum(image.num_bytes for image in images)) > caps.max_bytes:
        raise ValidationError(
            f"The images take {total} bytes, which is over this server's limit of {caps.max_bytes} for one request: "
            "send fewer or smaller ones, or raise --max-image-bytes.",
            param="messages",
        )
    pictures = {image: image.open(caps, f"Image {number}") for number, image in enumerate(images, 1)}
    return replace_images(messages, pictures.__getitem__)


def left_out(what: str) -> str:
    """A refusal would end an agent's session for good: the result stays in its history, and its user never chose it."""
    return f"[The tool gave {what} here. It is left out, since you cannot read it.]"


def without_tools_images(messages: Sequence[Message]) -> Sequence[Message]:
    note = {"type": "text", "text": left_out("an image")}
    return [_with_parts(message, lambda _: note) if message["role"] == "tool" else message for message in messages]


def _with_parts(message: Message, part_for: Callable[[Any], object]) -> dict[str, Any]:
    if not isinstance(parts := message.get("content"), list):
        return {**message}
    return {**message, "content": [part_for(part["image"]) if part["type"] == "image" else part for part in parts]}
