"""A Pillow image that the client sends looks to a server as it does to `LLM.chat`."""

import io

import numpy as np
import pytest
from PIL import Image

from openllm.text.images.picture import read_picture
from openllm_client.images import parts_of
from openllm_core.exceptions import ValidationError

ORIENTATION, CAMERA = 0x0112, 0x0110
NOISE = np.random.default_rng(0).bytes(12 * 8 * 4)


def sent(image):
    return parts_of({"images": [image]})[0]["image"]


def saved(kind, **options):
    Image.frombytes("RGB", (12, 8), NOISE).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["1", "L", "LA", "RGB", "RGBA", "CMYK", "YCbCr", "I;16", "I;16B"])
def test_each_mode_gives_the_same_pixels(mode):
    image = Image.frombytes(mode, (12, 8), NOISE)
    assert np.array_equal(read_picture(sent(image)).decode(), read_picture(image).decode())


def test_of_the_exif_only_the_orientation_is_sent():
    exif = Image.Exif()
    exif.update({ORIENTATION: 6, CAMERA: "A phone"})
    for data in (saved("JPEG", exif=exif), saved("PNG", exif=b"Exif\0\0nonsense")):
        png = sent(Image.open(io.BytesIO(data)))
        assert np.array_equal(read_picture(png).decode(), read_picture(data).decode())
        assert b"A phone" not in png


def test_what_would_arrive_spoiled_is_refused():
    for mode in ("I", "F", "I;16L"):
        with pytest.raises(ValidationError, match=f"mode {mode} cannot be sent"):
            sent(Image.new(mode, (2, 2)))
    with pytest.raises(ValidationError, match="cannot be decoded"):
        sent(Image.open(io.BytesIO(saved("PNG")[:100])))
