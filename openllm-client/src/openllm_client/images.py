"""Images in messages. The client takes what `LLM.chat` does, and sends only their data."""

import base64
import contextlib
import io
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from openllm_core.exceptions import ValidationError

_PNG_MODES = ("1", "L", "LA", "P", "I;16", "I;16B", "RGB", "RGBA")
_ORIENTATION_TAG = 0x0112
_EXIF_UP_TO_ORIENTATION = struct.pack(">2sHIHHHI", b"MM", 42, 8, 1, _ORIENTATION_TAG, 3, 1)
"""TIFF's header, and a directory whose only entry is one short number."""


def parts_of(message: Mapping[str, Any]) -> list[Any] | None:
    """Its content as parts, where each image is `{"type": "image", "image": bytes or text}`. None for plain text."""
    content, images = message.get("content"), message.get("images") or ()
    images = images if isinstance(images, list | tuple) else [images]
    if not isinstance(content, list | tuple):
        if not images:
            return None
        content = [] if content is None else [{"type": "text", "text": content}]
    return [*map(_image_part, images), *map(_part, content)]


def in_json(message: object) -> object:
    if not isinstance(message, Mapping) or (parts := parts_of(message)) is None:
        return message
    return {**without_images(message), "content": [*map(_json_part, parts)]}


def without_images(message: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in message.items() if key != "images"}


def _part(part: object) -> object:
    match part:
        case {"type": "image_url", "image_url": {"url": image} | image}:
            return _image_part(image)
        case {"type": "image", "image": image} | {"type": "image", "url": image}:
            return _image_part(image)
    return part


def _image_part(image: object) -> dict[str, Any]:
    return {"type": "image", "image": _data_of(image)}


def _json_part(part: object) -> object:
    match part:
        case {"type": "image", "image": bytes(data)}:
            # The server tells the format from the data.
            return _url_part(f"data:application/octet-stream;base64,{base64.b64encode(data).decode()}")
        case {"type": "image", "image": str(url)}:
            return _url_part(url)
    return part


def _url_part(url: str) -> object:
    return {"type": "image_url", "image_url": {"url": url}}


def _data_of(image: Any) -> bytes | str:
    """A string is never taken for a path, so that a program which passes on its users' JSON opens no file."""
    if isinstance(image, str):
        return image
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, os.PathLike):
        try:
            return Path(image).expanduser().read_bytes()
        except OSError as error:
            raise ValidationError(f"Cannot read the image {image}: {error.strerror}.", param="messages") from error
    if hasattr(image, "getexif"):  # Pillow's, which this package does not need.
        return _as_png(image)
    message = f"An image must be a data URL, bytes, a pathlib.Path or a Pillow image, not {type(image).__name__}."
    raise ValidationError(message, param="messages")


def _as_png(image: Any) -> bytes:
    """Of its EXIF, which may say where a photo was taken, only the orientation is sent."""
    if image.mode not in _PNG_MODES and image.mode.startswith(("I", "F")):  # Pillow would clip its values at 255.
        message = f"A Pillow image in the mode {image.mode} cannot be sent: scale it to the mode L or I;16 first."
        raise ValidationError(message, param="messages")
    try:
        image.load()
    except OSError as error:
        raise ValidationError(f"An image cannot be decoded: {error}.", param="messages") from error
    exif = b""
    with contextlib.suppress(Exception):  # It has none, or an editor left it broken.
        exif = _EXIF_UP_TO_ORIENTATION + struct.pack(">H6x", image.getexif()[_ORIENTATION_TAG])
    pixels = image if image.mode in _PNG_MODES else image.convert("RGBA" if image.has_transparency_data else "RGB")
    pixels.save(file := io.BytesIO(), "PNG", compress_level=1, exif=exif)
    return file.getvalue()
