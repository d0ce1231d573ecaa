"""Which files are images, and what their pixels are: one answer for sharding, training and predicting."""

import io
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from tdma_scale.errors import DatasetError
from tdma_scale.shards.deep_images import (
    TIFF_MAGIC,
    DeepPixels,
    deep_pixels,
    is_deep,
    keep_file,
    kept_file,
    needs_file,
    tiff_stand_in,
    windowed,
)
from tdma_scale.shards.deep_images import Window as Window

MAX_PIXELS = 250_000_000
# Only these of Pillow's decoders ever see a file. Some of its others start outside programs.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF")
# Formats that we cannot decode are here too, so that such a photo is reported and never passed over.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif", ".ppm", ".pgm"),
    *(".heic", ".heif", ".hif", ".avif", ".jxl", ".jp2"),
)
_PNG_MAGIC = b"\x89PNG"
_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif1", b"ftypmsf1")  # from the fifth byte
_LARGE_AVIF = 40_000_000  # pixels; Pillow's default limit for this format is a little higher
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_raising_limits = threading.RLock()


class UnreadableImage(DatasetError):
    """Bytes that give no image. The message is the cause alone; the caller knows which file it was."""


def open_upright_rgb(data: bytes, window: Window | None = None) -> Image.Image:
    """Decode an image as a viewer shows it: upright, 8-bit RGB, and on white where it is transparent.

    `window` gives the values of black and white in an image of more than 8 bits. Without one they are
    0 and 65,535, or 0 and 1 for floats.
    """
    with opened(data) as image:
        return upright_rgb(image, window)


@contextmanager
def opened(data: bytes) -> Iterator[Image.Image]:
    """Yield the image with only its header read. A failure to decode it in the block is `UnreadableImage`."""
    try:
        with ExitStack() as limits:
            try:
                image = _open(data)
            except (Image.DecompressionBombError, Image.DecompressionBombWarning, ValueError):
                limits.enter_context(_raised_limits())
                image = _open(data)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if _limited_while_loading(image, data):
                limits.enter_context(_raised_limits())
            yield image
    except (UnreadableImage, MemoryError):
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise UnreadableImage(f"more than the limit of {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        unknown = "not a JPEG, PNG, WebP, HEIC, AVIF, BMP, GIF or PPM image, or a grey or colour TIFF"
        raise UnreadableImage(unknown if data else "an empty file") from None
    except ImportError as error:
        raise UnreadableImage(f"its decoder is not installed ({error})") from error
    except Exception as error:  # Parsers raise many kinds on damaged bytes.
        raise UnreadableImage(f"damaged or cut short ({str(error).strip()})") from error


def upright_rgb(image: Image.Image, window: Window | None = None) -> Image.Image:
    """`open_upright_rgb` for an image that is open already."""
    if window is not None and kept_file(image) is None and needs_file(image):
        file = image.fp  # type: ignore[attr-defined]
        file.seek(0)
        return open_upright_rgb(file.read(), window)
    if window is not None and is_deep(image):
        levels = windowed(deep_pixels(image), window)
    elif image.mode.startswith(("I", "F")):
        levels = _without_window(image)
    else:
        image.load()
        levels = image
    # After decoding, since a PNG's EXIF may follow its pixels and a TIFF turns itself as it loads.
    return turned(_rgb(levels), orientation(image))


def turned(image: Image.Image, orientation: int) -> Image.Image:
    return image.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else image


def orientation(image: Image.Image) -> int:
    """The EXIF orientation, 1 to 8. Broken EXIF counts as none."""
    try:
        stated = image.getexif().get(ExifTags.Base.Orientation)
        return int(stated) if stated is not None and stated in _UPRIGHT else 1
    except Exception:
        return 1


def is_image(path: str) -> bool:
    """Whether a file starts as an image does."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123
            start = file.read(12)
        if start.startswith(_PNG_MAGIC) or start.startswith(_HEIF_BRANDS, 4):
            return True
        with Image.open(path, formats=FORMATS):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning)


@contextmanager
def quiet_decoders() -> Iterator[None]:
    """Hide Pillow's remarks on broken EXIF and large images, which name no file and change no pixel."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
        warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")
        yield


def _open(data: bytes) -> Image.Image:
    if data.startswith(_HEIF_BRANDS, 4) and b"avif" not in data[: int.from_bytes(data[:4])]:
        from pillow_heif import HeifImageFile  # used unregistered, which leaves Pillow as it was

        return HeifImageFile(io.BytesIO(data))  # type: ignore[no-untyped-call]
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        if data.startswith(TIFF_MAGIC) and (stand_in := tiff_stand_in(data, MAX_PIXELS)) is not None:
            return stand_in
        raise
    return keep_file(image, data) if needs_file(image) else image


@contextmanager
def _raised_limits() -> Iterator[None]:
    """Pillow's limits shut out a 200-megapixel photo, and a PNG with a megabyte of profile or text.

    They belong to the whole program, so they are raised only while such a file is decoded.
    """
    with _raising_limits:
        before = Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK
        # Twice ours, because AVIF is allowed half.
        Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = 2 * MAX_PIXELS, PngImagePlugin.MAX_TEXT_MEMORY
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK = before


def _limited_while_loading(image: Image.Image, data: bytes) -> bool:
    if image.format == "PNG":  # Text may follow the pixels.
        pixels = data.find(b"IDAT")
        return data.find(b"zTXt", pixels) > 0 or data.find(b"iTXt", pixels) > 0
    return image.format == "AVIF" and image.width * image.height > _LARGE_AVIF


def _rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def _without_window(image: Image.Image) -> Image.Image:
    """Scale deep values down without a window, where Pillow's own conversion would clip them to white."""
    pixels = deep_pixels(image) if image.format is None else DeepPixels(np.asarray(image)[..., None])
    values = pixels.values
    white = 1 if values.dtype.kind == "f" else 65535
    if not (values.min() >= 0 and values.max() <= white):
        raise UnreadableImage(
            f"its values run from {values.min():g} to {values.max():g}, and this dataset or model has no "
            "window that says which are black and white; save it with 8 or 16 bits"
        )
    levels = np.rint(values * 255) if white == 1 else values >> 8
    return windowed(pixels._replace(values=levels), (0, 255))
