"""An image of a conversation. It is checked by its header at once, and decoded only when a model needs its pixels."""

import base64
import hashlib
import os
import threading
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, Self

import attrs

from openllm.text.images import decoding
from openllm_core.exceptions import UnsupportedError, ValidationError

if TYPE_CHECKING:
    from PIL.Image import Image

_TO_STANDARD_BASE64 = str.maketrans("-_", "+/", " \t\r\n")
_URL_ESCAPES = ("%2B", "%2F", "%3D", "%0A", "%0D", "%20", "%2b", "%2f", "%3d", "%0a", "%0d")
_LONGEST_URL_HEAD = 256


@attrs.frozen(kw_only=True)
class ImageCaps:
    max_bytes: int = 64 * 2**20
    """Of one image's file."""
    max_pixels: int = 80_000_000
    """Of one image. A phone's photo has up to 50 million, and its panorama 64."""
    max_count: int = 256
    """In one conversation."""


DEFAULT_CAPS = ImageCaps()


class Picture:
    """A PNG, JPEG, WebP or GIF file. `name` is what refusals call it, and `param` the field that they blame."""

    def __init__(
        self, data: bytes, caps: ImageCaps = DEFAULT_CAPS, *, name: str = "The image", param: str = "messages"
    ) -> None:
        self.data, self.name, self.param = data, name, param
        if len(data) > caps.max_bytes:
            self.refuse(f"is over the limit of {caps.max_bytes} bytes: send a smaller file")
        with decoding.refusing(name, param):
            self.media_type, self.num_pixels = decoding.read_header(data, caps.max_pixels)

    @classmethod
    def from_base64(
        cls, text: str, caps: ImageCaps = DEFAULT_CAPS, *, name: str = "The image", param: str = "messages"
    ) -> Self:
        """In either alphabet, with or without padding and line breaks."""
        letters = text.translate(_TO_STANDARD_BASE64).rstrip("=") if text.isascii() else text
        try:
            data = base64.b64decode(letters + "=" * (-len(letters) % 4), validate=True)
        except ValueError:
            raise ValidationError(f"{name} is not valid base64.", param=param) from None
        return cls(data, caps, name=name, param=param)

    @classmethod
    def from_url(
        cls, url: str, caps: ImageCaps = DEFAULT_CAPS, *, name: str = "The image", param: str = "messages"
    ) -> Self:
        """Only a data URL, whose bytes tell their format whatever it calls them."""
        head, comma, _ = url[:_LONGEST_URL_HEAD].partition(",")
        if not head.lstrip().lower().startswith("data:"):
            raise UnsupportedError(
                f"{name} is not a data URL. No URL is fetched and no text is opened as a path: send the file itself, "
                "as data:image/png;base64,...",
                param=param,
            )
        if not (comma and head.rstrip().lower().endswith(";base64")):
            raise ValidationError(f"{name} must be in base64, as data:image/png;base64,...", param=param)
        text = url[len(head) + 1 :]
        for escape in _URL_ESCAPES if "%" in text else ():  # `unquote` takes tens of bytes for each percent sign.
            text = text.replace(escape, chr(int(escape[1:], 16)))
        return cls.from_base64(text, caps, name=name, param=param)

    @cached_property
    def digest(self) -> bytes:
        digest = hashlib.sha256(b"file\0")
        digest.update(self.data)
        return digest.digest()

    def decode(self) -> "Image":
        """Upright, in RGB."""
        with decoding.refusing(self.name, self.param):
            return decoding.upright_rgb(decoding.open_image(self.data))

    def to_url(self) -> str:
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"

    def refuse(self, reason: str) -> NoReturn:
        raise ValidationError(f"{self.name} {reason}.", param=self.param)

    def __repr__(self) -> str:
        return f"<{self.media_type} of {self.num_pixels} pixels>"


class _PillowPicture(Picture):
    """Its owner may draw on it later, so the digest and the model get one copy of its pixels."""

    _loading = threading.Lock()
    """Pillow reads a file on first use, which two threads must not do at once."""

    def __init__(self, image: "Image", caps: ImageCaps, *, name: str) -> None:
        self.name, self.param, self.media_type = name, "messages", "image/png"
        self._image = image
        self._copy: Image | None = None
        with decoding.refusing(name, self.param):
            self.num_pixels = decoding.count_pixels(image.size, caps.max_pixels)

    @cached_property
    def data(self) -> bytes:  # type: ignore[override]
        return decoding.to_png(self.decode())

    @cached_property
    def digest(self) -> bytes:
        image = self.decode()
        digest = hashlib.sha256(f"pixels {image.size}\0".encode())
        digest.update(image.tobytes())
        return digest.digest()

    def decode(self) -> "Image":
        with self._loading, decoding.refusing(self.name, self.param):
            if self._copy is None:
                upright = decoding.upright_rgb(self._image)
                self._copy = upright.copy() if upright is self._image else upright
            return self._copy


def read_picture(given: object, caps: ImageCaps = DEFAULT_CAPS, name: str = "The image") -> Picture:
    """A string is never taken for a path, so nothing that JSON can hold opens a file."""
    from PIL.Image import Image

    match given:
        case Picture():
            return given
        case str():
            return Picture.from_url(given, caps, name=name)
        case bytes() | bytearray() | memoryview():
            return Picture(bytes(given), caps, name=name)
        case Image():
            return _PillowPicture(given, caps, name=name)
        case os.PathLike():
            return Picture(_read_file(given, caps.max_bytes + 1), caps, name=os.fspath(given))
    message = f"{name} must be a data URL, bytes, a pathlib.Path or a Pillow image, not {type(given).__name__}."
    raise ValidationError(message, param="messages")


def _read_file(path: os.PathLike[str], limit: int) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            return file.read(limit)
    except OSError as error:
        message = f"Cannot read the image {os.fspath(path)}: {error.strerror}."
        raise ValidationError(message, param="messages") from error
