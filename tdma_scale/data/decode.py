"""Image files to uint8 crops. Worker threads run this, so the heavy parts all release the GIL.

Plain JPEGs and PNGs take short cuts to the pixels that `open_upright_rgb` defines; the rest go through it.
"""

import struct
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import simplejpeg
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn.functional import interpolate

from tdma_scale.data.augment.views import Positions, Views
from tdma_scale.shards.images import open_upright_rgb, opened, orientation

Pixels = NDArray[np.uint8]  # [height, width, 3], or a batch of such
_HUFFMAN_FRAMES = (0xC0, 0xC1, 0xC2)
_EXIF_OR_XMP, _START_OF_SCAN = 0xE1, 0xDA
_CHROMA_MARGIN = 2  # decoded rows below a crop that smoothing its colours may look at


@dataclass(frozen=True)
class PlainJpeg:
    """An upright 8-bit grey or colour JPEG."""

    data: bytes
    shape: tuple[int, int]
    height_at: int  # where the file states its height

    def decode(self, rows: int, shrink: int) -> Pixels:
        """At least the first `rows` rows, at 1 / `shrink` of the size.

        Rows cannot be skipped from the top, but a decoder that is told of a lower image stops early.
        """
        rows = min(rows + _CHROMA_MARGIN * shrink, self.shape[0])
        view = memoryview(self.data)
        data = b"".join((view[: self.height_at], rows.to_bytes(2), view[self.height_at + 2 :]))
        height, width = -(-rows // shrink), -(-self.shape[1] // shrink)
        pixels: Pixels = simplejpeg.decode_jpeg(data, min_height=height, min_width=width, strict=False)
        if pixels.shape != (height, width, 3):
            raise ValueError("decoded at another scale")
        return pixels


def plain_jpeg(data: bytes) -> PlainJpeg | None:
    if not data.startswith(b"\xff\xd8"):
        return None
    at, jpeg, tagged = 2, None, False
    while at + 10 <= len(data) and data[at] == 0xFF and data[at + 1] != _START_OF_SCAN:
        marker, length, bits, height, width, channels = struct.unpack_from(">BHBHHB", data, at + 1)
        if marker in _HUFFMAN_FRAMES and bits == 8 and channels in (1, 3):
            jpeg = PlainJpeg(data, (height, width), at + 5)
        tagged |= marker == _EXIF_OR_XMP
        at += 2 + length
    if data[at : at + 2] != bytes((0xFF, _START_OF_SCAN)):
        return None
    if tagged:
        with opened(data) as image:
            return jpeg if orientation(image) == 1 else None
    return jpeg


def whole_pixels(data: bytes) -> Pixels:
    return np.array(open_upright_rgb(data))


def stacked_pixels(files: Sequence[bytes]) -> Pixels:
    """Small images of one shape. On these, Pillow's parser and its inflating row by row take most time."""
    inflated = [_plain_png_lines(data) for data in files]
    if not all(inflated) or len({data[16:24] for data in files}) > 1:
        return np.stack([whole_pixels(data) for data in files])
    # They are unfiltered as one tall image, with the line of zeros that PNG's filters assume above each.
    width, height = struct.unpack_from(">II", files[0], 16)
    stored = zlib.compress(bytes(1 + 3 * width).join([b"", *inflated]), 0)
    tall = Image.frombytes("RGB", (width, (height + 1) * len(files)), stored, "zip", "RGB")
    return np.asarray(tall).reshape(len(files), height + 1, width, 3)[:, 1:]


def _plain_png_lines(data: bytes) -> bytes:
    """The filtered lines of an 8-bit RGB PNG of three chunks (header, pixels, end). Else nothing."""
    if (data[12:16], data[24:29], data[37:41]) != (b"IHDR", b"\x08\x02\0\0\0", b"IDAT"):
        return b""
    if len(data) != 57 + int.from_bytes(data[33:37]):
        return b""
    width, height = struct.unpack_from(">II", data, 16)
    size = height * (1 + 3 * width)
    try:
        lines = zlib.decompressobj().decompress(data[41:-16], size)
    except zlib.error:
        return b""
    return lines if len(lines) == size else b""


def crop_views(files: Sequence[bytes], positions: Positions, views: Views, out: Pixels) -> None:
    """Crop, resize and flip each file into its row of `out`. The views of one file share its decoding."""
    owners = defaultdict(list)  # A reader gives one object for each sample, which spares hashing its bytes.
    for row, data in enumerate(files):
        owners[id(data)].append(row)
    jpegs = {key: plain_jpeg(files[rows[0]]) for key, rows in owners.items()}
    # One draw for all rows is much quicker than one each. Only decoding tells the other files' shapes.
    boxes = views.boxes(
        positions, np.array([jpeg.shape if (jpeg := jpegs[id(data)]) else (1, 1) for data in files])
    )
    flips = views.flips(positions).tolist()
    for rows, jpeg in zip(owners.values(), jpegs.values(), strict=True):
        crops = _jpeg_crops(jpeg, boxes[rows].tolist(), views.preprocessing.image_size) if jpeg else None
        if crops is None:
            pixels = whole_pixels(files[rows[0]])
            found = views.boxes(positions[rows], np.array([pixels.shape[:2]] * len(rows))).tolist()
            crops = [pixels[top : top + height, left : left + width] for top, left, height, width in found]
        for row, crop in zip(rows, crops, strict=True):
            # Copied by NumPy, because PyTorch would start a team of threads in every worker to do it.
            # The view gives the batch a real stride, without which the result would not be channels last.
            image = torch.from_numpy(np.ascontiguousarray(crop)).view(1, *crop.shape).permute(0, 3, 1, 2)
            out[row] = _resized(image, views, flips[row]).numpy()


def crop_views_on_device(
    files: Sequence[bytes], positions: Positions, views: Views, device: torch.device
) -> torch.Tensor:
    """`crop_views` with plain JPEGs decoded by torchvision on the device: on a GPU, by nvJPEG."""
    from torchvision.io import ImageReadMode, decode_jpeg

    plain = [row for row, data in enumerate(files) if plain_jpeg(data)]
    encoded = [torch.frombuffer(bytearray(files[row]), dtype=torch.uint8) for row in plain]
    decoded = dict(zip(plain, decode_jpeg(encoded, ImageReadMode.RGB, device) if plain else [], strict=True))
    images = [
        decoded[row] if row in decoded else torch.from_numpy(whole_pixels(data)).to(device).permute(2, 0, 1)
        for row, data in enumerate(files)
    ]
    boxes = views.boxes(positions, np.array([image.shape[1:] for image in images])).tolist()
    crops = [
        _resized(image[None, :, top : top + height, left : left + width].float(), views, flip)
        for image, (top, left, height, width), flip in zip(
            images, boxes, views.flips(positions).tolist(), strict=True
        )
    ]
    return torch.stack(crops).round_().clamp_(0, 255).to(torch.uint8)


def _jpeg_crops(jpeg: PlainJpeg, boxes: list[list[int]], size: int) -> list[Pixels] | None:
    """Each box at the smallest of the decoder's scales that leaves it `size` pixels or more both ways."""
    rows = max(top + height for top, _, height, _ in boxes)
    decoded: dict[int, Pixels] = {}
    crops = []
    for box in boxes:
        shrink = next((factor for factor in (8, 4, 2) if min(box[2:]) >= factor * size), 1)
        if shrink not in decoded:
            try:
                decoded[shrink] = jpeg.decode(rows, shrink)
            except ValueError:  # a rare kind of JPEG that only Pillow's decoder takes
                return None
        top, left, height, width = (value // shrink for value in box)
        crops.append(decoded[shrink][top : top + height, left : left + width])
    return crops


def _resized(image: torch.Tensor, views: Views, flip: bool) -> torch.Tensor:
    """[1, 3, height, width] to [size, size, 3]."""
    size, mode = views.preprocessing.image_size, views.preprocessing.interpolation
    image = interpolate(image, (size, size), mode=mode, antialias=True)
    return (image.flip(3) if flip else image)[0].permute(1, 2, 0)
