"""An image to a model's input, in plain Pillow. Nothing here imports PyTorch."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.JpegImagePlugin import JpegImageFile

from tdma_scale.data.budget import decode_in_turn
from tdma_scale.errors import UserError
from tdma_scale.shards.images import FORMATS, Window, opened, upright_rgb

Pixels = NDArray[np.uint8]  # [height, width, 3], or a batch of such
IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
FITS = ("crop", "squash", "pad")
OVERSAMPLING = 2  # A JPEG decoded at a reduced scale keeps this many times the pixels needed, each way.
EXACT_CROP_PIXELS = 16_000_000  # Up to here a centre crop is the benchmarks' own, which decode at full scale.
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclass(frozen=True)
class Preprocessing:
    """How a picture becomes a square of `image_size`, and how that is normalised.

    "crop" resizes the short side to `image_size / crop_fraction` and keeps the centre. "squash" resizes both
    sides to `image_size`. "pad" resizes the long side to it, and centres the picture on the mean colour.
    """

    image_size: int
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"
    fit: str = "crop"
    window: Window | None = None  # the values of black and white in images deeper than 8 bits

    def __post_init__(self) -> None:
        for name in ("mean", "std", "window"):  # JSON gives lists back
            if (values := getattr(self, name)) is not None:
                object.__setattr__(self, name, tuple(map(float, values)))
        require(self.image_size >= 1, "image_size must be at least 1")
        require(len(self.mean) == len(self.std) == 3, "mean and std need three values each")
        require(min(self.std) > 0, "std must be positive")
        require(0 < self.crop_fraction <= 1, "crop_fraction must be above 0 and at most 1")
        require(self.interpolation in _FILTERS, "interpolation must be bilinear or bicubic")
        require(self.fit in FITS, f"fit must be crop, squash or pad, not {self.fit!r}")

    @property
    def fill(self) -> tuple[int, ...]:
        """The colour around a padded picture: the one that is zero after normalising."""
        return tuple(min(max(round(255 * value), 0), 255) for value in self.mean)

    def layout(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The resized height and width, and the square's top and left in them: negative for padding."""
        size, short, long = self.image_size, min(height, width), max(height, width)
        if self.fit == "squash":
            short = long = size
        elif self.fit == "pad":
            short, long = max(round(size * short / long), 1), size
        else:  # rounded as timm does
            resized = int(size / self.crop_fraction)
            short, long = resized, int(resized * long / short)
        height, width = (short, long) if height <= width else (long, short)
        return height, width, round((height - size) / 2), round((width - size) / 2)

    def reduction(self, height: int, width: int) -> int:
        """By how much an image of this shape may be shrunk as it is decoded: 1, 2, 4 or 8."""
        if self.fit == "crop" and height * width <= EXACT_CROP_PIXELS:
            return 1
        new_height, new_width, _, _ = self.layout(height, width)
        spare = min(height / new_height, width / new_width) / OVERSAMPLING
        return next((factor for factor in (8, 4, 2) if spare >= factor), 1)


def model_pixels(source: bytes | Image.Image, preprocessing: Preprocessing) -> Pixels:
    """An image file's bytes, or a Pillow image, as evaluation sees it: uint8, [size, size, 3].

    Any number of threads may call this. Large images take turns, so that their memory stays bounded.
    """
    if isinstance(source, ImageFile) and source.fp and _only_opened(source):
        source.fp.seek(0)  # Its file gives the same pixels as by name, and leaves none with the caller.
        source = source.fp.read()
    if isinstance(source, Image.Image):
        pixels, window = source.width * source.height, preprocessing.window
        return decode_in_turn(pixels, lambda: fitted(upright_rgb(source, window), preprocessing))
    return decoded(source, preprocessing, fitted)


def decoded(
    data: bytes, preprocessing: Preprocessing, keep: Callable[[Image.Image, Preprocessing], Pixels]
) -> Pixels:
    """What `keep` makes of a file's upright RGB picture. A JPEG comes shrunk by its `reduction`."""

    def decode() -> Pixels:
        with closing(image):  # which frees its pixels before the next image's turn
            return keep(upright_rgb(image, preprocessing.window), preprocessing)

    with opened(data) as image:
        stored = image.width * image.height
        if isinstance(image, JpegImageFile):  # HEIC's draft would be its thumbnail
            reduction = preprocessing.reduction(image.height, image.width)
            image.draft(None, (image.width // reduction, image.height // reduction))
        # A progressive JPEG's decoder holds all of it, whatever the scale.
        return decode_in_turn(stored if "progressive" in image.info else image.width * image.height, decode)


def fitted(picture: Image.Image, preprocessing: Preprocessing) -> Pixels:
    """An upright RGB picture as the model's square."""
    size, resampling = preprocessing.image_size, _FILTERS[preprocessing.interpolation]
    height, width, top, left = preprocessing.layout(picture.height, picture.width)
    if height * width <= 16 * size * size:
        square = Image.new("RGB", (size, size), preprocessing.fill)
        square.paste(picture.resize((width, height), resampling), (-left, -top))
    else:  # Resizing all of a long strip could take gigabytes. This differs only in rounding.
        across, down = picture.width / width, picture.height / height
        box = left * across, top * down, (left + size) * across, (top + size) * down
        square = picture.resize((size, size), resampling, box)
    return np.array(square)


def _only_opened(image: ImageFile) -> bool:
    return bool(image.tile) and image.tell() == 0 and image.format in (*FORMATS, "MPO")


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise UserError(f"{rule}.")
