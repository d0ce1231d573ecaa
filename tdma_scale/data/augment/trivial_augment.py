"""TrivialAugment (Müller and Hutter, 2021) on whole batches: one operation an image, at a random strength."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d

from tdma_scale.data.augment.pixel_ops import GREY, send, warp

# A warp is (rows' slope along columns, columns' slope along rows, shift down, shift right, angle), at most.
_WARPS = np.diag([0.99, 0.99, 0.45, 0.45, np.radians(135)])
_BLEND = 0.99


def _grey(images: Tensor) -> Tensor:
    return (images * send(GREY, torch.float32, images.device)).sum(3, keepdim=True)


def _away_from(base: Callable[[Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    return lambda images, level: images + _BLEND * level * (images - base(images))


def _blurred(images: Tensor) -> Tensor:
    return avg_pool2d(images.permute(0, 3, 1, 2), 3, 1, 1, count_include_pad=False).permute(0, 2, 3, 1)


def _posterize(images: Tensor, level: Tensor) -> Tensor:
    step = 2 ** (6 * level.abs()).round()
    return (images / step).floor() * step


def _solarize(images: Tensor, level: Tensor) -> Tensor:
    return images.where(images < 256 * (1 - level.abs()), 255 - images)


def _autocontrast(images: Tensor, _level: Tensor) -> Tensor:
    low, high = images.amin((1, 2), keepdim=True), images.amax((1, 2), keepdim=True)
    return ((images - low) * 255 / (high - low)).where(high > low, images)


def _equalize(images: Tensor, _level: Tensor) -> Tensor:
    """Each value becomes the share of its channel's pixels at or below it."""
    values = images.flatten(1, 2).long()
    counts = images.new_zeros(len(images), 256, 3).scatter_add_(
        1, values, torch.ones_like(images).flatten(1, 2)
    )
    return (counts.cumsum(1) * (255 / values.shape[1])).gather(1, values).view_as(images)


COLOUR_OPERATIONS = (
    _away_from(torch.zeros_like),  # brightness
    _away_from(_grey),  # saturation
    _away_from(lambda images: _grey(images).mean((1, 2), keepdim=True)),  # contrast
    _away_from(_blurred),  # sharpness
    _posterize,
    _solarize,
    _autocontrast,
    _equalize,
)
OPERATIONS = len(_WARPS) + len(COLOUR_OPERATIONS) + 1  # the last one does nothing


def trivial_augment(pixels: Tensor, operations: NDArray[np.int64], levels: NDArray[np.float64]) -> Tensor:
    """Vary uint8 [batch, size, size, 3]. `levels` run from -1 to 1."""
    device, varied = pixels.device, pixels.clone()
    if len(rows := np.flatnonzero(operations < len(_WARPS))):
        down_slope, right_slope, down, right, angle = (_WARPS[operations[rows]] * levels[rows, None]).T
        cos, sin, size = np.cos(angle), np.sin(angle), pixels.shape[1]
        maps = np.array([[cos, sin + down_slope, down * size], [right_slope - sin, cos, right * size]])
        chosen = send(rows, torch.int64, device)
        varied[chosen] = warp(pixels[chosen], maps)
    for number, operation in enumerate(COLOUR_OPERATIONS, len(_WARPS)):
        if len(rows := np.flatnonzero(operations == number)):
            chosen = send(rows, torch.int64, device)
            level = send(levels[rows, None, None, None], torch.float32, device)
            varied[chosen] = operation(pixels[chosen].float(), level).round_().clamp_(0, 255).to(torch.uint8)
    return varied
