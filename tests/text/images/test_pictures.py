"""An image, as people have it, gives the pixels that a viewer shows. What is no image gets a clear refusal."""

import base64
import io
import random
import struct
import zlib
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image, ImageOps
from transformers.image_transforms import convert_to_rgb

from openllm.text.images.picture import ImageCaps, Picture, read_picture
from openllm_core import UnsupportedError, ValidationError

ORIENTATION = 0x0112


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def noise(mode="RGB", size=(12, 8), seed=0):
    return Image.frombytes(mode, size, random.Random(seed).randbytes(len(Image.new(mode, size).tobytes())))


def pixels(given):
    image = read_picture(given).decode()
    assert image.mode == "RGB"
    return np.asarray(image)


def turned(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif


def png_header(width, height):
    def chunk(kind, body):
        return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))

    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", b"")


def with_palette(seed):
    image = noise("P")
    image.putpalette(random.Random(seed).randbytes(768))
    return image


FILES = {
    **{f"PNG in {mode}": saved(noise(mode)) for mode in ("1", "L", "LA", "RGB", "RGBA")},
    "PNG with a palette": saved(with_palette(1)),
    "PNG with alpha in its palette": saved(with_palette(1), transparency=bytes(range(256))),
    "PNG with a clear colour": saved(noise(), transparency=noise().getpixel((0, 0))),
    "PNG with a clear grey": saved(noise("L"), transparency=noise("L").getpixel((0, 0))),
    **{f"JPEG in {mode}": saved(noise(mode), "JPEG") for mode in ("L", "RGB", "CMYK")},
    "progressive JPEG": saved(noise(), "JPEG", progressive=True),
    "JPEG with a video after it": saved(noise(), "JPEG") + b"\0\0\0\x18ftypmp42" * 9,
    "WebP": saved(noise(), "WEBP"),
    "WebP with alpha": saved(noise("RGBA"), "WEBP", lossless=True),
    "GIF": saved(with_palette(1), "GIF"),
    "GIF with a clear colour": saved(with_palette(1), "GIF", transparency=noise("P").getpixel((0, 0))),
    **{
        f"{kind} of two frames": saved(noise(), kind, save_all=True, append_images=[noise(seed=1)])
        for kind in ("PNG", "GIF", "WEBP", "MPO")
    },
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_and_its_pillow_image_give_what_transformers_makes_of_it(name):
    expected = convert_to_rgb(Image.open(io.BytesIO(FILES[name])), return_numpy=True)
    assert np.array_equal(pixels(FILES[name]), expected)
    assert np.array_equal(pixels(Image.open(io.BytesIO(FILES[name]))), expected)


@pytest.mark.parametrize("kind", ["JPEG", "MPO", "PNG", "WEBP"])
def test_an_image_is_turned_upright_once(kind):
    frames = {"save_all": True, "append_images": [noise(seed=1)]} if kind == "MPO" else {}
    for orientation in range(10):
        data = saved(noise(), kind, exif=turned(orientation), **frames)
        expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))
        assert expected.shape[:2] == ((12, 8) if 5 <= orientation <= 8 else (8, 12))
        assert np.array_equal(pixels(data), expected)
        assert np.array_equal(pixels(Image.open(io.BytesIO(data))), expected)
        assert np.array_equal(ImageOps.exif_transpose(Picture(data).decode()), expected)


def test_broken_exif_leaves_an_image_as_it_lies():
    assert np.array_equal(pixels(saved(noise(), exif=b"Exif\0\0nonsense")), noise())


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (128, 255), (255, 0)])
def test_ink_on_a_transparent_ground_can_be_seen(ink, ground):
    image = Image.new("RGBA", (2, 1))
    image.putpixel((0, 0), (ink, ink, ink, 255))
    assert pixels(saved(image)).tolist() == [[[ink] * 3, [ground] * 3]]


def test_an_image_that_is_all_clear_is_white():
    assert pixels(saved(Image.new("RGBA", (2, 2)))).min() == 255


def test_deep_greys_are_scaled_and_not_clipped():
    levels = np.arange(256).reshape(16, 16)
    deep = Image.fromarray((levels * 257).astype(np.uint16))
    others = [(levels * 257).astype(np.int32), levels.astype(np.int32), (levels / 255).astype(np.float32)]
    for given in (saved(deep), deep, *map(Image.fromarray, others)):
        assert np.array_equal(pixels(given)[..., 1], levels)
    assert pixels(saved(deep, transparency=257))[0, :3, 0].tolist() == [0, 255, 2]


def test_every_way_to_give_a_file_gives_the_same_picture(tmp_path):
    data = saved(noise(size=(13, 9)))
    (file := tmp_path / "a photo.JPG").write_bytes(data)
    plain = base64.b64encode(data).decode()
    texts = [plain, plain.rstrip("="), quote(plain), base64.urlsafe_b64encode(data).decode()]
    texts.append(base64.encodebytes(data).decode().replace("\n", "\r\n"))
    heads = ["data:image/png;base64", "DATA:image/jpg;name=a.png;BASE64", "data:;base64"]
    urls = [f"{head},{text}" for head in heads for text in texts]
    for given in (bytearray(data), memoryview(data), file, Picture(data).to_url(), *urls):
        picture = read_picture(given)
        assert (picture.digest, picture.media_type) == (Picture(data).digest, "image/png")


def test_a_string_is_neither_fetched_nor_opened(tmp_path):
    (file := tmp_path / "a.png").write_bytes(saved(noise()))
    for text in (str(file), file.as_uri(), "https://example.invalid/a.png"):
        with pytest.raises(UnsupportedError, match="not a data URL"):
            read_picture(text)


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        (b"", "is empty"),
        (b"hello", "is not a PNG, JPEG, WebP or GIF file"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n", "is not a PNG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC, which is not supported: convert it"),
        (b"\0\0\0\x1cftypavif\0\0\0\0avifmif1", "AVIF"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (saved(noise(), "TIFF"), "TIFF"),
        (saved(noise(), "BMP"), "BMP"),
        (b"\x89PNG\r\n\x1a\n", "damaged or cut short"),
        (png_header(60000, 60000), "60000 x 60000 pixels, which is over the limit"),
        (png_header(1, 1) + png_header(60000, 60000)[8:], "60000 x 60000 pixels"),
        (b"GIF89a\xff\xff\xff\xff", "65535 x 65535 pixels"),
        (Image.new("RGB", (0, 5)), "no pixels"),
        ("data:image/png;base64,a!b=", "not valid base64"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:image/svg+xml,<svg/>", "must be in base64"),
        (np.zeros((2, 2, 3)), "not ndarray"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_image_is_refused_by_its_name_before_any_decoding(given, reason):
    with pytest.raises(ValidationError, match=f"^The third .*{reason}"):
        read_picture(given, name="The third")


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(ValidationError, match=r"absent\.png: No such file"):
        read_picture(tmp_path / "absent.png")


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP", "GIF"])
def test_a_file_that_is_cut_short_is_refused_and_a_damaged_one_raises_nothing_else(kind):
    data, rng = saved(noise(size=(40, 40)), kind), random.Random(0)
    for length in range(1, len(data) * 9 // 10, 61):
        with pytest.raises(ValidationError):
            Picture(data[:length]).decode()
    outcomes = set()
    for _ in range(100):
        damaged = bytearray(data)
        damaged[rng.randrange(min(len(data), 200))] ^= 1 << rng.randrange(8)
        try:
            outcomes.add(Picture(bytes(damaged), ImageCaps(max_pixels=10_000)).decode().mode)
        except ValidationError:
            outcomes.add("refused")
    assert "refused" in outcomes <= {"RGB", "refused"}


def test_the_caps_are_exact_and_admit_a_phones_photo():
    assert Picture(png_header(9248, 6936)).num_pixels > 64_000_000
    data = saved(noise(), "JPEG")
    assert Picture(data, ImageCaps(max_bytes=len(data), max_pixels=96)).num_pixels == 96
    with pytest.raises(ValidationError, match=f"limit of {len(data) - 1} bytes"):
        Picture(data, ImageCaps(max_bytes=len(data) - 1))
    for given in (data, noise()):
        with pytest.raises(ValidationError, match="12 x 8 pixels, which is over the limit of 95"):
            read_picture(given, ImageCaps(max_pixels=95))


def test_pillow_images_of_equal_bytes_that_look_different_have_different_digests():
    sideways = noise()
    sideways.getexif()[ORIENTATION] = 6
    clear = with_palette(1)
    clear.info["transparency"] = clear.getpixel((0, 0))
    images = [noise(), noise(size=(8, 12)), sideways, noise("YCbCr"), with_palette(1), with_palette(2), clear]
    assert len({image.tobytes() for image in images}) == 2
    assert len({read_picture(image).digest for image in images}) == len(images)
    assert read_picture(noise()).digest == read_picture(noise()).digest


def test_drawing_on_a_pillow_image_later_changes_neither_its_digest_nor_its_pixels():
    picture = read_picture(image := noise())
    digest = picture.digest
    image.paste("red", (0, 0, 5, 5))
    assert np.array_equal(picture.decode(), noise())
    assert np.array_equal(pixels(picture.to_url()), noise())
    assert read_picture(image).digest != digest
