"""Images of more than 8 bits a channel: their values in full, and a window that makes 8 bits of them.

Pillow keeps only the top 8 bits of deep colour, and has no mode for half or double floats or for colour
floats. tifffile and imagecodecs decode those, and are imported only when such a file is met.
"""

import io
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

if TYPE_CHECKING:
    from tifffile import TiffPage

Window = tuple[float, float]  # the values of black and white
TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2  # TIFF's photometric interpretations
_BAND = 1 << 20  # values scaled at a time, to bound the memory


class DeepPixels(NamedTuple):
    values: NDArray[Any]  # [height, width, 1 or 3], in the file's own type; NaN where there is no data
    alpha: NDArray[Any] | None = None
    inverted: bool = False  # the lowest value is white


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F")) or kept_file(image) is not None


def needs_file(image: Image.Image) -> bool:
    """Whether this is a deep image, opened and not yet loaded, whose values Pillow may not give in full."""
    tiles = getattr(image, "tile", None)
    if not tiles or image.tell():
        return False
    if image.format == "TIFF":
        bits = image.getexif().get(ExifTags.Base.BitsPerSample, 1)
        return bool(np.max(bits) > 8) and image.mode != "CMYK"
    if image.format == "PPM":
        return image.mode == "RGB" and tiles[0].codec_name == "ppm" and tiles[0].args[1] > 255
    return image.format == "PNG" and tiles[0].args in ("RGB;16B", "RGBA;16B", "LA;16B")


def keep_file(image: Image.Image, data: bytes) -> Image.Image:
    # Not in `info`, which crops and other images made from this one would inherit.
    image.deep_file = data  # type: ignore[attr-defined]
    return image


def kept_file(image: Image.Image) -> bytes | None:
    return getattr(image, "deep_file", None)


def tiff_stand_in(data: bytes, most_pixels: int) -> Image.Image | None:
    """For a deep TIFF that Pillow cannot open, a blank image that has its size, orientation and file."""
    page = _first_page(data)
    channels = page.samplesperpixel - len(page.extrasamples)
    known = (page.photometric, channels) in ((_WHITE_IS_ZERO, 1), (_BLACK_IS_ZERO, 1), (_RGB, 3))
    if not known or page.dtype is None or page.dtype.kind not in "iuf" or page.dtype.itemsize < 2:
        return None
    if page.samplesperpixel > 4 or page.imagedepth > 1:
        return None
    if page.imagewidth * page.imagelength > most_pixels:
        raise Image.DecompressionBombError
    image = Image.new("F", (page.imagewidth, page.imagelength), None)
    image.getexif()[ExifTags.Base.Orientation] = int(page.tags.valueof("Orientation", 1))
    return keep_file(image, data)


def deep_pixels(image: Image.Image) -> DeepPixels:
    data = kept_file(image)
    if data is None:
        return DeepPixels(np.asarray(image)[..., None])
    if data.startswith(TIFF_MAGIC):
        return _tiff_pixels(data)
    if data.startswith(b"P6"):
        # The values are brought to 16 bits, as Pillow brings grey ones.
        header = Image.open(io.BytesIO(data), formats=["PPM"]).tile[0]
        values = np.frombuffer(data, ">u2", 3 * image.width * image.height, header.offset)
        scale = np.float32(65535 / header.args[1])  # type: ignore[index, operator]
        return DeepPixels(values.reshape(image.height, image.width, 3) * scale)
    from imagecodecs import png_decode

    return _with_alpha(png_decode(data))


def windowed(pixels: DeepPixels, window: Window) -> Image.Image:
    """8 bits, spread evenly from the window's black to its white. A missing value is black."""
    levels = _levels(pixels.values, *(window[::-1] if pixels.inverted else window))
    image = Image.fromarray(levels if levels.shape[2] == 3 else levels[..., 0])
    if pixels.alpha is not None:
        image.putalpha(Image.fromarray(_levels(pixels.alpha, 0, _full_scale(pixels.alpha))))
    return image


def _full_scale(values: NDArray[Any]) -> int:
    return 1 if values.dtype.kind == "f" else int(np.iinfo(values.dtype).max)


def _levels(values: NDArray[Any], black: float, white: float) -> NDArray[np.uint8]:
    levels = np.empty(values.shape, np.uint8)
    exact = np.float32 if values.dtype.kind in "iu" and values.itemsize == 2 else np.float64
    rows = max(1, _BAND // values[0].size)
    with np.errstate(over="ignore", invalid="ignore"):
        for top in range(0, len(values), rows):
            band: NDArray[Any] = values[top : top + rows].astype(exact)
            band -= black
            band *= 255 / (white - black)
            # fmax, unlike clip, turns NaN to 0.
            levels[top : top + rows] = np.rint(np.fmin(np.fmax(band, 0, out=band), 255, out=band), out=band)
    return levels


def _first_page(data: bytes) -> "TiffPage":
    from tifffile import TiffFile

    return TiffFile(io.BytesIO(data)).pages.first


def _tiff_pixels(data: bytes) -> DeepPixels:
    page = _first_page(data)
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # [planes, height, width, samples of each]
    values = planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)
    if "GDAL_NODATA" in page.tags and page.nodata != 0:
        values = np.where(values == page.nodata, np.nan, values)
    if page.extrasamples[:1] == (0,):  # a further channel that is not alpha
        values = values[..., : -len(page.extrasamples)]
    return _with_alpha(values)._replace(inverted=page.photometric == _WHITE_IS_ZERO)


def _with_alpha(values: NDArray[Any]) -> DeepPixels:
    return DeepPixels(values[..., :-1], values[..., -1]) if values.shape[2] in (2, 4) else DeepPixels(values)
