"""Proves that an image decodes, as cheaply as that can be done, and shrinks it if asked."""

import hashlib
import io
from typing import NamedTuple

from PIL import Image

from tdma_scale.shards.images import opened, orientation, upright_rgb

JPEG_QUALITY = 90
LOSSLESS_UP_TO = 64  # pixels on the short side: below this, JPEG's 8-pixel blocks would show
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg"}


class CheckedImage(NamedTuple):
    data: bytes
    extension: str  # the true one, whatever the file was called
    shape: tuple[int, int]  # upright height and width


def digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def check_image(data: bytes, short_side: int | None = None) -> CheckedImage:
    """Decode `data` or raise `UnreadableImage`. The bytes are kept unless the image exceeds `short_side`."""
    with opened(data) as image:
        if short_side is not None and min(image.size) > short_side:
            return _shrunk(image, short_side)
        extension = _EXTENSIONS.get(str(image.format), str(image.format).lower())
        if extension != "jpg":
            width, height = upright_rgb(image).size
            return CheckedImage(data, extension, (height, width))
        width, height = image.size
        # Grey and at an eighth of the size, libjpeg still reads every coefficient, and skips most arithmetic.
        image.draft("L", (1, 1))
        image.load()
        return CheckedImage(data, extension, (width, height) if orientation(image) > 4 else (height, width))


def _shrunk(image: Image.Image, short_side: int) -> CheckedImage:
    scale = short_side / min(image.size)
    long_side = round(max(image.size) * scale)
    # A large JPEG decodes at reduced scale, down to twice the size needed, so that nothing aliases.
    image.draft(None, (2 * short_side, 2 * short_side))
    upright = upright_rgb(image)
    size = (long_side, short_side) if upright.width > upright.height else (short_side, long_side)
    small = upright.resize(size, Image.Resampling.BICUBIC)
    small.info = {}  # A CMYK or grey source's colour profile does not fit these pixels.
    encoded = io.BytesIO()
    if short_side <= LOSSLESS_UP_TO:
        small.save(encoded, "PNG")
        return CheckedImage(encoded.getvalue(), "png", (small.height, small.width))
    small.save(encoded, "JPEG", quality=JPEG_QUALITY)
    return CheckedImage(encoded.getvalue(), "jpg", (small.height, small.width))
