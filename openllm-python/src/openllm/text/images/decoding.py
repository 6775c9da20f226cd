"""From an image's file to the pixels that a viewer would show. Pillow is imported with the first image."""

import contextlib
import io
import re
import struct
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from openllm_core.exceptions import ValidationError

if TYPE_CHECKING:
    from PIL.Image import Image

_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/webp": rb"RIFF....WEBP",
    "image/gif": rb"GIF8[79]a",
}
_OTHER_SIGNATURES = {
    "AVIF": rb"....ftyp(avi[fs]|.{4,40}avif)",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cx]|m[is]f1)",
    "TIFF": rb"II\*\0|MM\0\*",
    "BMP": rb"BM....\0\0\0\0",
    "PDF": rb"%PDF-",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<\?xml.*)?<svg",
}
"""Only to say what a refused file is."""
_FORMATS = "PNG, JPEG, WebP or GIF"
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_NEARLY_WHITE = 240


class _UnfitError(Exception):
    """Its text follows the image's name."""


@contextlib.contextmanager
def refusing(name: str, param: str) -> Iterator[None]:
    """Whatever goes wrong within is the fault of the image with this name."""
    try:
        yield
    except _UnfitError as error:
        raise ValidationError(f"{name} {error}.", param=param) from None
    except MemoryError:
        raise
    except Exception as error:  # Pillow's readers raise many kinds.
        message = f"{name} cannot be decoded, so it may be damaged or cut short: {str(error).rstrip('.')}."
        raise ValidationError(message, param=param) from error


def read_header(data: bytes, max_pixels: int) -> tuple[str, int]:
    """The media type, and the number of pixels."""
    media_type = _media_type(data)
    for size in _declared_sizes(data, media_type):
        count_pixels(size, max_pixels)
    return media_type, count_pixels(open_image(data).size, max_pixels)


def count_pixels(size: tuple[int, int], max_pixels: int) -> int:
    width, height = size
    if width * height > max_pixels:
        raise _UnfitError(f"has {width} x {height} pixels, which is over the limit of {max_pixels}: scale it down")
    if not width * height:
        raise _UnfitError("has no pixels")
    return width * height


def open_image(data: bytes) -> "Image":
    """With one of four readers, whatever others are installed. Of several frames, it shows the first."""
    from PIL import GifImagePlugin, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    readers: dict[str, Callable[[io.BytesIO], Image]] = {
        "image/png": PngImagePlugin.PngImageFile,
        "image/jpeg": JpegImagePlugin.JpegImageFile,
        "image/webp": WebPImagePlugin.WebPImageFile,
        "image/gif": GifImagePlugin.GifImageFile,
    }
    return readers[_media_type(data)](io.BytesIO(data))


def upright_rgb(image: "Image") -> "Image":
    """It is the same object if that needs no change."""
    from PIL.Image import Transpose

    image.load()
    turn = _turn_of(image)
    if image.mode.startswith(("I", "F")):
        image = _in_eight_bits(image)
    if image.has_transparency_data:
        image = _on_a_ground(image)
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if turn:
        image = image.transpose(Transpose[turn])
        image.info.clear()  # Or a later reader of its EXIF would turn it again.
    return image


def to_png(image: "Image") -> bytes:
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


def _media_type(data: bytes) -> str:
    for media_type, signature in _SIGNATURES.items():
        if re.match(signature, data, re.S):
            return media_type
    for name, signature in _OTHER_SIGNATURES.items():
        if re.match(signature, data[:1024], re.S):
            raise _UnfitError(f"is in the format {name}, which is not supported: convert it to {_FORMATS}")
    raise _UnfitError(f"is not a {_FORMATS} file" if data else "is empty")


def _declared_sizes(data: bytes, media_type: str) -> Iterator[tuple[int, int]]:
    """Merely opening an animation may fill a canvas, so its size is read before Pillow sees it."""
    if media_type == "image/gif":
        yield struct.unpack_from("<HH", data, 6)
    elif media_type == "image/png":
        position, kind = 8, b""
        while kind != b"IEND" and position + 16 <= len(data):  # Pillow heeds a header wherever it stands.
            length, kind, width, height = struct.unpack_from(">I4sII", data, position)
            if kind == b"IHDR":
                yield width, height
            position += length + 12


def _turn_of(image: "Image") -> str | None:
    with contextlib.suppress(Exception):  # Editors leave broken EXIF in good images, which viewers show as they lie.
        return _TURNS.get(image.getexif().get(_ORIENTATION_TAG, 1))
    return None


def _in_eight_bits(image: "Image") -> "Image":
    """Pillow's own conversion of deep greys clips them at 255, which leaves nearly all white."""
    import numpy as np
    from PIL.Image import fromarray

    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        grey = fromarray((values >> 8).astype(np.uint8))
    else:  # These modes have no range of their own, so it is the least of the usual ones that holds the values.
        levels = np.nan_to_num(values.astype(np.float32), posinf=0).clip(min=0)
        peak = float(levels.max())
        white = next((top for top in (1, 255, 65535) if peak <= top), peak)
        grey = fromarray((levels * (255 / white)).round().astype(np.uint8))
    if (clear := image.info.get("transparency")) is not None:
        grey.putalpha(fromarray(values != clear))
    return grey


def _on_a_ground(image: "Image") -> "Image":
    """On white, as transformers' processors lay it. Only what would vanish there, such as white text, gets black."""
    from PIL.Image import new

    colored = image if image.mode == "RGBA" else image.convert("RGBA")
    flat = new("RGB", image.size, "white")
    flat.paste(colored, mask=colored)
    if _darkest(flat) >= _NEARLY_WHITE and colored.getbbox():
        flat.paste("black", (0, 0, *image.size))
        flat.paste(colored, mask=colored)
    return flat


def _darkest(image: "Image") -> int:
    return min(place % 256 for place, count in enumerate(image.histogram()) if count)
