"""`data.decode=device`: training's JPEGs decoded by TorchCodec, which on a GPU uses nvJPEG."""

import io
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tdma_scale.data.augment.pixel_ops import send
from tdma_scale.data.augment.views import Positions, Views
from tdma_scale.data.budget import runs_within
from tdma_scale.data.decode import PlainJpeg, crop_views, plain_jpeg, resized_view
from tdma_scale.data.preprocessing import Pixels
from tdma_scale.errors import UserError

# nvJPEG decodes at full scale, and whole batches of files wait for it, so large photos stay with the workers.
MAX_FILE_BYTES, MAX_PIXELS = 1 << 20, 16_000_000
CALL_PIXELS = 128_000_000  # decoded on the device at one time

Prepared = PlainJpeg | Pixels  # a file for the device, or a finished view


def require_decoder(device: torch.device) -> None:
    """Fail at the start, where otherwise every JPEG would count as refused and be decoded slowly."""
    file = io.BytesIO()
    Image.new("RGB", (64, 64)).save(file, "JPEG")
    try:
        from torchcodec.decoders import decode_jpeg

        decode_jpeg(file.getvalue(), device=device)
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(
            f"data.decode=device needs TorchCodec, which cannot decode a JPEG on {device} here: {error}\n"
            "Install a torchcodec built for this device, or set data.decode=workers."
        ) from error


def prepare(files: Sequence[bytes], positions: Positions, views: Views) -> list[Prepared]:
    """The worker threads' part: they make the views of the files that the device does not take."""
    prepared: list[Prepared] = []
    for row, data in enumerate(files):
        jpeg = plain_jpeg(data) if len(data) <= MAX_FILE_BYTES else None
        suits = jpeg is not None and jpeg.pixels <= MAX_PIXELS
        prepared.append(jpeg if jpeg and suits else _on_host(data, positions[row], views))
    return prepared


def crop_views_on_device(
    prepared: Sequence[Prepared], positions: Positions, views: Views, device: torch.device
) -> Tensor:
    """What `crop_views` gives, to within rounding, as uint8 on the device."""
    jpegs = [(row, item) for row, item in enumerate(prepared) if isinstance(item, PlainJpeg)]
    crops: dict[int, Tensor] = {}
    for part in runs_within([jpeg.pixels for _, jpeg in jpegs], CALL_PIXELS):
        crops |= _crops(_decoded(jpegs[part], device), positions, views)
    for row, item in enumerate(prepared):
        if row not in crops:
            pixels = _on_host(item.data, positions[row], views) if isinstance(item, PlainJpeg) else item
            crops[row] = send(pixels, torch.float32, device)
    return torch.stack([crops[row] for row in range(len(prepared))]).round_().clamp_(0, 255).to(torch.uint8)


def _decoded(jpegs: list[tuple[int, PlainJpeg]], device: torch.device) -> dict[int, Tensor]:
    """By row, without those that the decoder refuses. One refusal fails a whole call, so it is halved.

    nvJPEG's hardware ignores the order of the stream. TorchCodec 1.0 drains the stream before it decodes and
    before it returns, but not before it raises.
    """
    from torchcodec.decoders import decode_jpeg

    try:
        images = decode_jpeg([jpeg.data for _, jpeg in jpegs], device=device)
        return {row: image for (row, _), image in zip(jpegs, images, strict=True)}
    except RuntimeError:
        torch.get_device_module(device).synchronize(device)  # or nvJPEG could write into memory used anew
    half = len(jpegs) // 2
    return _decoded(jpegs[:half], device) | _decoded(jpegs[half:], device) if half else {}


def _crops(images: dict[int, Tensor], positions: Positions, views: Views) -> dict[int, Tensor]:
    own = positions[list(images)]
    shapes = np.array([image.shape[1:] for image in images.values()], np.int64).reshape(-1, 2)
    choices = zip(images.items(), views.boxes(own, shapes).tolist(), views.flips(own).tolist(), strict=True)
    return {
        row: resized_view(image[None, :, top : top + height, left : left + width].float(), views, flip)
        for (row, image), (top, left, height, width), flip in choices
    }


def _on_host(data: bytes, position: np.int64, views: Views) -> Pixels:
    size = views.preprocessing.image_size
    out = np.empty((1, size, size, 3), np.uint8)
    crop_views([data], np.array([position]), views, out)
    return out.reshape(size, size, 3)
