"""Proves that an image decodes, as cheaply as that can be done, takes its fingerprint, and shrinks it."""

import hashlib
import io
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import simplejpeg
from PIL import Image

from tdma_scale.shards.deep_images import is_deep
from tdma_scale.shards.images import Window, opened, orientation, turned, upright_rgb
from tdma_scale.shards.near_copies import SIDE, fingerprint, thumbnails

JPEG_QUALITY = 90
LOSSLESS_UP_TO = 64  # pixels on the short side: below this, JPEG's 8-pixel blocks would show
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic", None: "tiff"}
_DRAFT = 4 * SIDE  # a JPEG decoded smaller than this gives a thumbnail that depends on its size


class WindowNeeded(Exception):
    """A deep image was met before the dataset had a window."""


@dataclass(frozen=True)
class Rendering:
    """How a file becomes pixels."""

    short_side: int | None = None
    window: Window | None = None
    ask_for_window: bool = False  # raise `WindowNeeded` for a deep image


class CheckedImage(NamedTuple):
    data: bytes
    extension: str  # the true one, whatever the file was called
    shape: tuple[int, int]  # upright height and width
    fingerprint: bytes
    clipped: bool  # a deep image that the window leaves all black or all white


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def check_image(data: bytes, rendering: Rendering) -> CheckedImage:
    """Decode `data` or raise `UnreadableImage`. The bytes are kept unless the image exceeds `short_side`."""
    with opened(data) as image:
        deep = is_deep(image)
        if not (deep and rendering.ask_for_window):
            return _checked(image, data, rendering, deep)
    raise WindowNeeded


def _checked(image: Image.Image, data: bytes, rendering: Rendering, deep: bool) -> CheckedImage:
    extension = _EXTENSIONS.get(image.format) or str(image.format).lower()
    if rendering.short_side is not None and min(image.size) > rendering.short_side:
        upright = _shrunk(image, rendering.short_side, rendering.window)
        data, extension = _encoded(upright)
        size, (grey, colour) = upright.size, thumbnails(upright)
    elif extension == "jpg":
        turn = orientation(image)
        size = (image.height, image.width) if turn > 4 else image.size
        grey, colour = (turned(thumbnail, turn) for thumbnail in _jpeg_thumbnails(image, data))
    else:
        upright = upright_rgb(image, rendering.window)
        size, (grey, colour) = upright.size, thumbnails(upright)
    clipped = deep and grey.getextrema() in ((0, 0), (255, 255))
    return CheckedImage(data, extension, (size[1], size[0]), fingerprint(grey, colour), clipped)


def _jpeg_thumbnails(image: Image.Image, data: bytes) -> tuple[Image.Image, Image.Image]:
    """At a reduced scale, libjpeg still reads every coefficient, and skips most arithmetic."""
    drafted = image.draft(None, (_DRAFT, _DRAFT))
    box = drafted[1] if drafted else None
    # simplejpeg is the quicker, and refuses more. Pillow has the last word.
    if image.mode != "CMYK":
        with suppress(ValueError):
            least = {"min_height": image.height, "min_width": image.width}
            pixels = simplejpeg.decode_jpeg(data, "RGBX", fastupsample=True, **least)
            if pixels.shape[:2] == (image.height, image.width):
                small = Image.frombuffer("RGBX", image.size, pixels, "raw", "RGBX", 0, 1)
                grey, colour = thumbnails(small, box)
                return grey, colour.convert("RGB")
    return thumbnails(image.convert("RGB"), box)


def _shrunk(image: Image.Image, short_side: int, window: Window | None) -> Image.Image:
    scale = short_side / min(image.size)
    long_side = round(max(image.size) * scale)
    # A large JPEG decodes at reduced scale, down to twice the size needed, so that nothing aliases.
    image.draft(None, (2 * short_side, 2 * short_side))
    upright = upright_rgb(image, window)
    size = (long_side, short_side) if upright.width > upright.height else (short_side, long_side)
    small = upright.resize(size, Image.Resampling.BICUBIC)
    small.info = {}  # A CMYK or grey source's colour profile does not fit these pixels.
    return small


def _encoded(image: Image.Image) -> tuple[bytes, str]:
    encoded = io.BytesIO()
    if min(image.size) <= LOSSLESS_UP_TO:
        image.save(encoded, "PNG")
        return encoded.getvalue(), "png"
    image.save(encoded, "JPEG", quality=JPEG_QUALITY)
    return encoded.getvalue(), "jpg"
