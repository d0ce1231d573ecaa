"""The part of augmentation that is done on whole batches, on the training device.

Batches are [batch, height, width, 3] here. Nothing waits for the device.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from tdma_scale.data.augment.pixel_ops import pick, send, warp
from tdma_scale.data.augment.trivial_augment import trivial_augment
from tdma_scale.data.augment.views import Positions, Views
from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.data.transforms import as_float, normalize_

GREY = np.array([0.299, 0.587, 0.114])


def eval_crops(pixels: torch.Tensor, preprocessing: Preprocessing) -> torch.Tensor:
    """`model_pixels` for a batch of whole images."""
    size, (height, width) = preprocessing.image_size, pixels.shape[1:3]
    new_height, new_width, top, left = preprocessing.layout(height, width)
    if (new_height, new_width) == (height, width):
        return pixels[:, top : top + size, left : left + size]
    down, across = height / new_height, width / new_width
    spans = [[[top * down, size * down, 0, height], [left * across, size * across, 0, width]]]
    return _resample(pixels, np.array(spans), preprocessing)


def training_crops(pixels: torch.Tensor, positions: Positions, views: Views) -> torch.Tensor:
    """Crop and resize a batch of whole images."""
    if views.augment.crop != "resized":
        return eval_crops(pixels, views.preprocessing)
    boxes = views.boxes(positions, np.array([pixels.shape[1:3]] * len(pixels)))
    corner, sides = boxes[:, :2], boxes[:, 2:]
    return _resample(pixels, np.stack([corner, sides, corner, corner + sides], 2), views.preprocessing)


def finish(pixels: torch.Tensor, positions: Positions, views: Views, *, flipped: bool) -> torch.Tensor:
    """uint8 crops to the model's input, [batch, 3, size, size]. `flipped` says that flips are done."""
    augment = views.augment
    flips = np.zeros(len(pixels), bool) if flipped else views.flips(positions)
    if augment.crop == "padded" or flips.any():
        pixels = _shift_and_flip(pixels, views.shifts(positions), flips)
    if augment.rotation:
        pixels = _rotate(pixels, views.angles(positions))
    if augment.trivial_augment:
        pixels = trivial_augment(pixels, *views.operations(positions))
    images = as_float(pixels)
    if augment.color_jitter:
        images = _jitter(images, views.jitters(positions), views.jitter_orders(positions))
    images = normalize_(images, views.preprocessing)
    if augment.cutout:
        _cut_out_(images, views.cutouts(positions), augment.cutout)
    return images.permute(0, 3, 1, 2)


def _resample(pixels: torch.Tensor, spans: NDArray[np.generic], preprocessing: Preprocessing) -> torch.Tensor:
    """Pillow's resize as two matrix products, so that each image can have its own box.

    `spans` is [batch or 1, 2, 4]: down and across, the box's start and length, and the first and end pixel
    that the filter may touch.
    """
    size, (count, height, width, _) = preprocessing.image_size, pixels.shape
    down, across = send(spans, torch.float32, pixels.device).unbind(1)
    with torch.autocast(pixels.device.type, enabled=False):
        columns = pixels.transpose(1, 2).reshape(count, width, height * 3).float()
        columns = (_filter(across, width, preprocessing) @ columns).round_().clamp_(0, 255)
        lines = columns.view(count, size, height, 3).transpose(1, 2).reshape(count, height, size * 3)
        lines = (_filter(down, height, preprocessing) @ lines).round_().clamp_(0, 255)
    return lines.to(torch.uint8).view(count, size, size, 3)


def _filter(spans: torch.Tensor, length: int, preprocessing: Preprocessing) -> torch.Tensor:
    """[batch, size, length]: the weight of each stored pixel in each output pixel."""
    size = preprocessing.image_size
    start, extent, first, end = spans[:, :, None, None].unbind(1)
    stored = torch.arange(length, device=spans.device) + 0.5
    centres = start + (torch.arange(size, device=spans.device)[:, None] + 0.5) * extent / size
    away = (stored - centres).abs() / (extent / size).clamp(min=1)  # widened when shrinking: antialiasing
    if preprocessing.interpolation == "bilinear":
        weights = (1 - away).clamp(min=0)
    else:
        near, far = (1.5 * away - 2.5) * away * away + 1, -0.5 * (away - 1) * (away - 2).clamp(max=0) ** 2
        weights = torch.where(away < 1, near, far)
    weights = weights * ((stored > first) & (stored < end))
    return weights / weights.sum(2, keepdim=True)


def _shift_and_flip(
    pixels: torch.Tensor, shifts: NDArray[np.int64], flips: NDArray[np.bool_]
) -> torch.Tensor:
    steps = np.arange(pixels.shape[1])
    lines = np.stack([shifts[:, :1] + steps, shifts[:, 1:] + np.where(flips[:, None], steps[::-1], steps)])
    rows, columns = send(lines, torch.int32, pixels.device)
    return pick(pixels, rows[:, :, None], columns[:, None, :])


def _rotate(pixels: torch.Tensor, angles: NDArray[np.float64]) -> torch.Tensor:
    cos, sin, none = np.cos(angles), np.sin(angles), np.zeros_like(angles)
    return warp(pixels, np.array([[cos, sin, none], [-sin, cos, none]]))


def _jitter(images: torch.Tensor, factors: NDArray[np.float64], orders: NDArray[np.int64]) -> torch.Tensor:
    """Brightness, contrast and saturation, in each image's own order and clipped after each.

    They blend with black, the mean grey and each pixel's grey, so each is a matrix on a colour and the mean.
    """
    factor, kind = np.take_along_axis(factors, orders, 1).T[..., None, None], orders.T[..., None, None]
    grey = (1 - factor) * np.broadcast_to(GREY[:, None], (3, 3))
    turns = np.stack([factor * np.eye(3) + (kind == 2) * grey, (kind == 1) * grey], 1)
    with torch.autocast(images.device.type, enabled=False):
        for of_own, of_mean in send(turns, torch.float32, images.device):
            mean = images.mean(1).mean(1, keepdim=True)
            images = (
                torch.baddbmm(mean @ of_mean, images.flatten(1, 2), of_own).clamp_(0, 255).view_as(images)
            )
    return images


def _cut_out_(images: torch.Tensor, corners: NDArray[np.int64], side: int) -> None:
    """Zero, after normalising, is the mean colour."""
    past = np.arange(images.shape[1]) - corners.T[:, :, None]
    rows, columns = send((past >= 0) & (past < side), torch.float32, images.device)
    lines = images.flatten(2)
    lines.addcmul_(lines * rows[:, :, None], columns.repeat_interleave(3, 1)[:, None, :], value=-1)
