"""Image files to uint8 crops. Worker threads run this, so the heavy parts all release the GIL.

Plain JPEGs are decoded by simplejpeg, straight into an array and at the scale that each crop needs.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import simplejpeg
import torch
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch.nn.functional import interpolate

from tdma_scale.data.augment.views import Positions, Views
from tdma_scale.data.budget import decode_in_turn
from tdma_scale.data.preprocessing import Pixels, Preprocessing, decoded, model_pixels
from tdma_scale.shards.images import opened, orientation


@dataclass(frozen=True)
class PlainJpeg:
    """An upright grey or colour JPEG."""

    data: bytes
    shape: tuple[int, int]
    progressive: bool

    @property
    def pixels(self) -> int:
        return self.shape[0] * self.shape[1]

    def decode(self, shrink: int) -> Pixels:
        """At 1 / `shrink` of the size."""
        height, width = (-(-side // shrink) for side in self.shape)
        decode = partial(simplejpeg.decode_jpeg, self.data, min_height=height, min_width=width, strict=False)
        pixels: Pixels = decode_in_turn(self.pixels if self.progressive else height * width, decode)
        if pixels.shape != (height, width, 3):
            raise ValueError("decoded at another scale")
        return pixels


def plain_jpeg(data: bytes) -> PlainJpeg | None:
    with opened(data) as image:
        plain = isinstance(image, JpegImageFile) and image.mode in ("L", "RGB") and orientation(image) == 1
        return PlainJpeg(data, (image.height, image.width), "progressive" in image.info) if plain else None


def whole_pixels(data: bytes, preprocessing: Preprocessing) -> Pixels:
    """Any image file, to cut views from. A large one is shrunk as far as evaluation allows."""
    return decoded(data, preprocessing, _reduced)


def _reduced(picture: Image.Image, preprocessing: Preprocessing) -> Pixels:
    reduction = preprocessing.reduction(picture.height, picture.width)  # only a JPEG is shrunk already
    return np.array(picture.reduce(reduction) if reduction > 1 else picture)


def crop_views(files: Sequence[bytes], positions: Positions, views: Views, out: Pixels) -> None:
    """Crop, resize and flip each file into its row of `out`. The views of one file share its decoding."""
    owners = defaultdict(list)  # A reader gives one object for each sample, which spares hashing its bytes.
    for row, data in enumerate(files):
        owners[id(data)].append(row)
    flips = views.flips(positions).tolist()
    if views.whole:
        for rows in owners.values():
            pixels = model_pixels(files[rows[0]], views.preprocessing)
            out[rows] = [pixels[:, ::-1] if flips[row] else pixels for row in rows]
        return
    jpegs = {key: plain_jpeg(files[rows[0]]) for key, rows in owners.items()}
    # One draw for all rows is much quicker than one each. Only decoding tells the other files' shapes.
    shapes = [jpeg.shape if (jpeg := jpegs[id(data)]) else (1, 1) for data in files]
    boxes = views.boxes(positions, np.array(shapes, np.int64))
    for rows, jpeg in zip(owners.values(), jpegs.values(), strict=True):
        crops = _jpeg_crops(jpeg, boxes[rows].tolist(), views) if jpeg else None
        if crops is None:
            pixels = whole_pixels(files[rows[0]], views.preprocessing)
            found = views.boxes(positions[rows], np.full((len(rows), 2), pixels.shape[:2], np.int64)).tolist()
            crops = [pixels[top : top + height, left : left + width] for top, left, height, width in found]
        for row, crop in zip(rows, crops, strict=True):
            # Copied by NumPy, because PyTorch would start a team of threads in every worker to do it.
            # The view gives the batch a real stride, without which the result would not be channels last.
            image = torch.from_numpy(np.ascontiguousarray(crop)).view(1, *crop.shape).permute(0, 3, 1, 2)
            out[row] = resized_view(image, views, flips[row]).numpy()


def _jpeg_crops(jpeg: PlainJpeg, boxes: list[list[int]], views: Views) -> list[Pixels] | None:
    """Each box at the smallest of the decoder's scales at which it need not be enlarged."""
    scales: dict[int, Pixels] = {}
    crops = []
    for box in boxes:
        new_height, new_width, _, _ = views.layout(*box[2:])
        spare = min(box[2] // new_height, box[3] // new_width)
        shrink = next((factor for factor in (8, 4, 2) if spare >= factor), 1)
        if shrink not in scales:
            try:
                scales[shrink] = jpeg.decode(shrink)
            except ValueError:  # a rare kind of JPEG that only Pillow's decoder takes
                return None
        top, left, height, width = (value // shrink for value in box)
        crops.append(scales[shrink][top : top + height, left : left + width])
    return crops


def resized_view(image: torch.Tensor, views: Views, flip: bool) -> torch.Tensor:
    """A box's pixels, [1, 3, height, width], to [size, size, 3]."""
    preprocessing = views.preprocessing
    height, width, top, left = views.layout(*image.shape[2:])
    image = interpolate(image, (height, width), mode=preprocessing.interpolation, antialias=True)
    if preprocessing.fit == "pad":
        square = image.new_empty(1, 3, preprocessing.image_size, preprocessing.image_size)
        for channel, value in enumerate(preprocessing.fill):
            square[:, channel] = value
        square[:, :, -top : height - top, -left : width - left] = image
        image = square
    return (image.flip(3) if flip else image)[0].permute(1, 2, 0)
