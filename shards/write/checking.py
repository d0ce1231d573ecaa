"""Proves that an image decodes, as cheaply as that can be done, takes its fingerprint, and shrinks it."""

import hashlib
import io
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import imagecodecs
import simplejpeg
from PIL import Image

from tdma_scale.shards.deep_images import is_deep
from tdma_scale.shards.images import (
    MAX_PIXELS,
    UnreadableImage,
    Window,
    opened,
    orientation,
    turned,
    upright_rgb,
)
from tdma_scale.shards.near_copies import SIDE, Thumbnails, fingerprint, thumbnails
from tdma_scale.shards.sources.samples import Sample

JPEG_QUALITY = 90
LOSSLESS_UP_TO = 64  # pixels on the short side: below this, JPEG's 8-pixel blocks would show
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "HEIF": "heic", None: "tiff"}
_DRAFT = 4 * SIDE  # a JPEG decoded smaller than this gives a thumbnail that depends on its size
_BATCH, _BATCH_BYTES = 32, 32_000_000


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
    clipped: bool  # a deep image that the window leaves all black or all white
    shrunk: bool
    fingerprint: bytes
    digest: int  # of the source's bytes


class _Decoded(NamedTuple):
    source: bytes
    extension: str
    size: tuple[int, int]
    thumbnails: Thumbnails
    deep: bool = False
    shrunk: bytes | None = None


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def check_samples(samples: Sequence[Sample], rendering: Rendering) -> Iterator[CheckedImage | str]:
    """Each sample's image, or why it has none.

    A few go through each step together. That keeps the step's code in the processor's cache, and takes
    a quarter off the time for small images.
    """
    largest = max((sample.size for sample in samples), default=0)
    for batch in batched(samples, max(1, min(_BATCH, _BATCH_BYTES // (largest + 1)))):
        files = [_or_why_not(sample.read) for sample in batch]
        decoded = [data if isinstance(data, str) else _or_why_not(_decode, data, rendering) for data in files]
        yield from [image if isinstance(image, str) else _checked(image) for image in decoded]


def check_image(data: bytes, rendering: Rendering) -> CheckedImage:
    """Decode `data` or raise `UnreadableImage`. The bytes are kept unless the image exceeds `short_side`."""
    return _checked(_decode(data, rendering))


def _or_why_not[Result](step: Callable[..., Result], *arguments: object) -> Result | str:
    try:
        return step(*arguments)
    except UnreadableImage as error:
        return str(error)


def _checked(image: _Decoded) -> CheckedImage:
    clipped = image.deep and image.thumbnails[0].getextrema() in ((0, 0), (255, 255))
    data, shape = image.shrunk or image.source, (image.size[1], image.size[0])
    return CheckedImage(
        data,
        image.extension,
        shape,
        clipped,
        bool(image.shrunk),
        fingerprint(*image.thumbnails),
        digest(image.source),
    )


def _decode(data: bytes, rendering: Rendering) -> _Decoded:
    short_side = rendering.short_side or MAX_PIXELS
    if _is_bare_jpeg(data) and (quick := _quick_jpeg(data, short_side)):
        return quick
    if _is_bare_png(data) and (quick := _quick_png(data, short_side)):
        return quick
    with opened(data) as image:
        deep = is_deep(image)
        if not (deep and rendering.ask_for_window):
            extension, shrunk = _EXTENSIONS.get(image.format) or str(image.format).lower(), None
            if min(image.size) > short_side:
                upright = _shrunk(image, short_side, rendering.window)
                shrunk, extension = _encoded(upright)
            elif extension == "jpg":
                return _jpeg(image, data)
            else:
                upright = upright_rgb(image, rendering.window)
            return _Decoded(data, extension, upright.size, thumbnails(upright), deep, shrunk)
    raise WindowNeeded


def _is_bare_jpeg(data: bytes) -> bool:
    """Whether a JPEG has no metadata but JFIF's, so that Pillow need not parse it for an orientation."""
    return data.startswith(b"\xff\xd8\xff\xe0") and data[20:22] == b"\xff\xdb" and b"\xff\xe1" not in data


def _is_bare_png(data: bytes) -> bool:
    """Whether a PNG is 8-bit RGB in three chunks: header, pixels and end. Small images mostly are."""
    layout = data[12:16], data[24:29], data[37:41], len(data) - int.from_bytes(data[33:37])
    return layout == (b"IHDR", b"\x08\x02\0\0\0", b"IDAT", 57)


def _quick_png(data: bytes, short_side: int) -> _Decoded | None:
    """On a small image, Pillow's parser takes twice as long as the decoding."""
    width, height = struct.unpack_from(">II", data, 16)
    if min(width, height) <= short_side and width * height <= MAX_PIXELS:
        with suppress(RuntimeError, ValueError):
            image = Image.frombytes("RGB", (width, height), imagecodecs.png_decode(data).tobytes())
            return _Decoded(data, "png", image.size, thumbnails(image))
    return None


def _jpeg(image: Image.Image, data: bytes) -> _Decoded:
    """simplejpeg is the quicker, and refuses more. Pillow has the last word."""
    size, turn = image.size, orientation(image)
    if quick := _quick_jpeg(data, MAX_PIXELS):
        grey, colour = quick.thumbnails
    else:
        drafted = image.draft(None, (_DRAFT, _DRAFT))
        grey, colour = thumbnails(image.convert("RGB"), drafted[1] if drafted else None)
    upright = turned(grey, turn), turned(colour, turn)
    return _Decoded(data, "jpg", (size[1], size[0]) if turn > 4 else size, upright)


def _quick_jpeg(data: bytes, short_side: int) -> _Decoded | None:
    """At a reduced scale, libjpeg still reads every coefficient, and skips most arithmetic."""
    with suppress(ValueError, KeyError):  # the latter for rare layouts of colour
        height, width, colours, _ = simplejpeg.decode_jpeg_header(data)
        if min(height, width) > short_side or height * width > MAX_PIXELS or colours in ("CMYK", "YCCK"):
            return None
        scale = next((scale for scale in (8, 4, 2) if min(height, width) >= scale * _DRAFT), 1)
        size = -(-width // scale), -(-height // scale)
        pixels = simplejpeg.decode_jpeg(
            data, "RGBX", fastupsample=True, min_width=size[0], min_height=size[1]
        )
        if pixels.shape[1::-1] == size:
            small = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1)
            grey, colour = thumbnails(small, (0, 0, width / scale, height / scale))
            return _Decoded(data, "jpg", (width, height), (grey, colour.convert("RGB")))
    return None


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
