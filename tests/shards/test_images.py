import io
import subprocess
import sys
import zlib

import numpy as np
import pytest
from imagecodecs import png_encode
from PIL import Image, PngImagePlugin

from tdma_scale.shards import images
from tdma_scale.shards.images import UnreadableImage, is_image, open_upright_rgb, upright_rgb
from tests.images import encoded, heic, picture, tiff, write

COLOUR = np.asarray(picture(3)).astype(np.int64)
GREY = COLOUR[..., 0]
TURNED = [(274, "H", 1, 6)]


def pixels(data, window=None):
    return np.asarray(open_upright_rgb(data, window))


def netpbm(magic, values):
    return b"%s 40 30 65535\n" % magic + values.astype(">u2").tobytes()


@pytest.mark.parametrize("levels", [GREY, COLOUR], ids=["grey", "colour"])
@pytest.mark.parametrize(
    ("kind", "black", "step"),
    [
        ("u2", 7000, 1),
        ("i2", -1024, 8),
        ("u4", 2**31 - 100, 1),
        ("i4", -70_000, 999),
        ("i8", 5, 3),
        ("f2", -1, 1 / 128),
        ("f4", 20, 0.01),
        ("f8", 1e9, 1e-3),
    ],
)
@pytest.mark.parametrize("options", [{}, {"byteorder": ">", "compression": "lzw"}, {"tile": (16, 16)}])
def test_a_window_gives_back_the_levels_of_any_tiff(levels, kind, black, step, options):
    data = tiff(
        (black + step * levels).astype(kind),
        photometric="rgb" if levels is COLOUR else "minisblack",
        **options,
    )
    assert (pixels(data, (black, black + 255 * step)) == np.atleast_3d(levels)).all()


@pytest.mark.parametrize(
    ("data", "levels"),
    [
        (png_encode((4 * GREY).astype("u2")), GREY),
        (png_encode((4 * COLOUR).astype("u2")), COLOUR),
        (png_encode(np.dstack([4 * GREY, 0 * GREY + 65535]).astype("u2")), GREY),
        (png_encode(np.dstack([4 * COLOUR, 0 * GREY]).astype("u2")), 0 * GREY + 255),
        (netpbm(b"P5", 4 * GREY), GREY),
        (netpbm(b"P6", 4 * COLOUR), COLOUR),
        (tiff((4 * COLOUR).astype("u2").transpose(2, 0, 1), photometric="rgb", planarconfig=2), COLOUR),
        (tiff((4 * GREY).astype("u2"), photometric="miniswhite"), 255 - GREY),
        (tiff((4 * GREY).astype("u2"), bitspersample=12), GREY),
        (tiff(np.rot90(4 * GREY).astype("u2"), extratags=TURNED), GREY),
        (tiff(np.rot90(4 * GREY).astype("f8"), extratags=TURNED), GREY),
        (encoded(picture(3)), COLOUR),
    ],
    ids=range(12),
)
def test_ten_bits_in_other_layouts(data, levels):
    assert (pixels(data, (0, 1020)) == np.atleast_3d(levels)).all()


def test_a_callers_own_image_is_read_in_full_and_left_unchanged():
    image = Image.open(io.BytesIO(png_encode((4 * COLOUR).astype("u2"))))
    for _ in range(2):
        assert (np.asarray(upright_rgb(image, (0, 1020))) == COLOUR).all()
    assert upright_rgb(image.crop((0, 0, 5, 4)), (0, 1020)).size == (5, 4)


def test_values_outside_the_window_are_clipped_and_missing_ones_black():
    values = np.array([[np.nan, -np.inf, -3e38, 5, 15, 3e38, np.inf]], "f4")
    assert pixels(tiff(values), (10, 20))[0, :, 0].tolist() == [0, 0, 0, 0, 128, 255, 255]


def test_without_a_window_the_top_bits_are_taken():
    deep = np.array([[0, 0x80FF, 0xFFFF]], "u2")
    colour = np.dstack([deep] * 3)
    for data in (png_encode(deep), tiff(deep), png_encode(colour), tiff(colour, photometric="rgb")):
        assert pixels(data)[0, :, 1].tolist() == [0, 128, 255]
    for kind in ("f4", "f8"):
        assert pixels(tiff(np.array([[0, 0.2, 1]], kind)))[0, :, 1].tolist() == [0, 51, 255]
        with pytest.raises(UnreadableImage, match="from 0 to 9"):
            pixels(tiff(np.array([[0, 9]], kind)))
    assert pixels(encoded(Image.new("RGBA", (1, 1), (9, 9, 9, 0)))).tolist() == [[[255] * 3]]


@pytest.mark.parametrize("encode", [heic, lambda image, **more: encoded(image, "AVIF", quality=95, **more)])
def test_heic_and_avif_are_turned_once(encode, tmp_path):
    upright, exif = picture(1, (96, 64)), Image.Exif()
    exif[274] = 6
    data = encode(upright.transpose(Image.Transpose.ROTATE_90), exif=exif.tobytes())
    assert np.abs(pixels(data) - np.asarray(upright, float)).mean() < 3
    assert is_image(write(tmp_path / "no extension", data))
    with pytest.raises(UnreadableImage):
        pixels(data[:-200])


def chunk(kind, body):
    return len(body).to_bytes(4) + kind + body + zlib.crc32(kind + body).to_bytes(4)


def test_a_png_with_megabytes_of_profile_or_text_is_sound():
    plain, text = encoded(picture(3)), chunk(b"zTXt", b"note\0\0" + zlib.compress(b"a" * 2**21))
    limit = PngImagePlugin.MAX_TEXT_CHUNK
    for data in (
        encoded(picture(3), icc_profile=bytes(2**21)),
        plain[:33] + text + plain[33:],
        plain[:-12] + text + plain[-12:],
    ):
        assert (pixels(data) == COLOUR).all()
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("limit", [100, 1000])
def test_our_pixel_limit_holds_and_pillows_is_left_alone(monkeypatch, limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    files = [encoded(picture(0), kind) for kind in ("JPEG", "PNG", "TIFF", "WEBP", "AVIF")]
    files.append(tiff(GREY / 255))
    assert {open_upright_rgb(data).size for data in files} == {(40, 30)}
    monkeypatch.setattr(images, "MAX_PIXELS", 700)
    for data in files:
        with pytest.raises(UnreadableImage, match="limit of 700 pixels"):
            open_upright_rgb(data)
    assert limit == Image.MAX_IMAGE_PIXELS


def test_importing_changes_nothing_and_loads_no_rare_decoder():
    code = """
import sys, warnings, numpy, PIL.Image
before = PIL.Image.MAX_IMAGE_PIXELS, list(warnings.filters)
import tdma_scale.shards.images
assert before == (PIL.Image.MAX_IMAGE_PIXELS, warnings.filters)
assert not {"pillow_heif", "tifffile", "imagecodecs"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
