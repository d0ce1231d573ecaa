"""Which files are images, and what their pixels are: one answer for sharding, training and predicting."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from tdma_scale.errors import DatasetError

Window = tuple[float, float]  # the values of black and white in images deeper than 8 bits
MAX_PIXELS = 250_000_000
# Only these decoders ever see a file. Some of Pillow's others start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM")
# Formats that we cannot decode are here too, so that such a photo is reported and never passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".avif", ".jxl", ".jp2"),
)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow refuses at twice its own limit, which by default shuts out a phone's 200-megapixel photos.
if Image.MAX_IMAGE_PIXELS is not None:
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
# Remarks on broken EXIF, which name no file and change no pixel.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")


class UnreadableImage(DatasetError):
    """Bytes that give no image. The message is the cause alone; the caller knows which file it was."""


def open_upright_rgb(data: bytes, window: Window | None = None) -> Image.Image:
    """Decode an image as a viewer shows it: upright, 8-bit RGB, and on white where it is transparent."""
    with opened(data) as image:
        return upright_rgb(image, window)


@contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """Yield the image with only its header read. A failure to decode it in the block is `UnreadableImage`."""
    too_large = f"more than the limit of {MAX_PIXELS:,} pixels"
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise UnreadableImage(too_large)
        yield image
    except (UnreadableImage, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise UnreadableImage(too_large) from None
    except UnidentifiedImageError:
        unknown = "not a JPEG, PNG, WebP, BMP, TIFF, GIF or PPM image"
        raise UnreadableImage(unknown if data else "an empty file") from None
    except Exception as error:  # Pillow's parsers raise many kinds on damaged bytes.
        raise UnreadableImage(f"damaged or cut short ({error})") from error


def upright_rgb(image: Image.Image, window: Window | None = None) -> Image.Image:
    image.load()  # First, since a PNG's EXIF may follow its pixels and a TIFF turns itself as it loads.
    turn = _UPRIGHT.get(orientation(image))
    image = _rgb(image)
    return image if turn is None else image.transpose(turn)


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8. Broken EXIF counts as none."""
    try:
        stated = image.getexif().get(ExifTags.Base.Orientation)
        return int(stated) if stated is not None and stated in _UPRIGHT else 1
    except Exception:
        return 1


def _rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Scale deep grey values down, where Pillow's own conversion would clip them to white."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise UnreadableImage(
            f"its values run from {values.min():g} to {values.max():g}, so black and white are unknown; "
            "save it with 8 or 16 bits"
        )
    return Image.fromarray((np.rint(values * 255) if image.mode == "F" else values >> 8).astype(np.uint8))


def is_image(path: str) -> bool:
    try:
        with Image.open(path, formats=FORMATS):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)
