"""How images are prepared for a model, and how training varies them."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from PIL import Image

from tdma_scale.data.buffers import empty
from tdma_scale.errors import UserError
from tdma_scale.shards.images import open_upright_rgb

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}


@dataclass(frozen=True)
class Preprocessing:
    """Evaluation resizes the short side to `image_size / crop_fraction` and crops the centre."""

    image_size: int
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"
    fit: str = "crop"  # or "squash", "pad"
    window: tuple[float, float] | None = None  # the values of black and white in images deeper than 8 bits

    def __post_init__(self) -> None:
        for name in ("mean", "std"):  # JSON gives lists back
            object.__setattr__(self, name, tuple(map(float, getattr(self, name))))
        _require(self.image_size >= 1, "image_size must be at least 1")
        _require(len(self.mean) == len(self.std) == 3, "mean and std need three values each")
        _require(min(self.std) > 0, "std must be positive")
        _require(0 < self.crop_fraction <= 1, "crop_fraction must be above 0 and at most 1")
        _require(self.interpolation in _FILTERS, "interpolation must be bilinear or bicubic")

    def eval_window(self, height: int, width: int) -> tuple[int, int, int, int]:
        """The resized height and width, and the crop's top and left in them, rounded as timm does."""
        short = int(self.image_size / self.crop_fraction)
        long = int(short * max(height, width) / min(height, width))
        height, width = (short, long) if height <= width else (long, short)
        return height, width, round((height - self.image_size) / 2), round((width - self.image_size) / 2)


@dataclass(frozen=True)
class ImageAugment:
    """Applied in the order of the fields. "padded" and "none" start from evaluation's crop."""

    crop: str = "resized"  # "resized", "padded" or "none"
    min_area: float = 0.08  # the least share of the image that a resized crop shows
    padding: int = 4  # the most that a padded crop shifts, in output pixels
    flip: bool = True
    rotation: float = 0.0  # the most degrees either way
    trivial_augment: float = 0.0  # the strongest that its operations get, from 0 to 1
    color_jitter: float = 0.0  # brightness, contrast and saturation each vary by up to this share
    cutout: int = 0  # the side of a blanked square, in output pixels

    def __post_init__(self) -> None:
        _require(self.crop in ("resized", "padded", "none"), "crop must be resized, padded or none")
        _require(0 < self.min_area <= 1, "min_area must be above 0 and at most 1")
        for name in ("padding", "rotation", "trivial_augment", "color_jitter", "cutout"):
            _require(getattr(self, name) >= 0, f"{name} must not be negative")

    @property
    def varies(self) -> bool:
        changes = self.flip, self.rotation, self.trivial_augment, self.color_jitter, self.cutout
        return self.crop != "none" or any(changes)


def eval_pixels(data: bytes, preprocessing: Preprocessing) -> torch.Tensor:
    """An image file as evaluation sees it: uint8, [3, size, size]."""
    image, size = open_upright_rgb(data), preprocessing.image_size
    height, width, top, left = preprocessing.eval_window(image.height, image.width)
    resampling = _FILTERS[preprocessing.interpolation]
    if height * width <= 16 * size * size:
        image = image.resize((width, height), resampling).crop((left, top, left + size, top + size))
    else:  # Resizing all of a long strip could take gigabytes. This differs only in rounding.
        across, down = image.width / width, image.height / height
        box = left * across, top * down, (left + size) * across, (top + size) * down
        image = image.resize((size, size), resampling, box)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def normalize(pixels: torch.Tensor, preprocessing: Preprocessing) -> torch.Tensor:
    """uint8 [batch, 3, height, width] to the model's input: float32, channels last."""
    return normalize_(as_float(pixels.permute(0, 2, 3, 1)), preprocessing).permute(0, 3, 1, 2)


def as_float(pixels: torch.Tensor) -> torch.Tensor:
    return empty(tuple(pixels.shape), torch.float32, pixels.device).copy_(pixels)


def normalize_(images: torch.Tensor, preprocessing: Preprocessing) -> torch.Tensor:
    """Normalise float [batch, height, width, 3] with values up to 255, in place."""
    scale, shift = _scale_and_shift(preprocessing, images.shape[2], images.device)
    lines = images.flatten(2)  # A CPU vectorises over whole lines, but not over three channels.
    return torch.addcmul(shift, lines, scale, out=lines).view_as(images)


@lru_cache(32)
def _scale_and_shift(
    preprocessing: Preprocessing, width: int, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    mean, std = (
        torch.tensor(values * width, dtype=torch.float32, device=device)
        for values in (preprocessing.mean, preprocessing.std)
    )
    return 1 / (255 * std), -mean / std


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise UserError(f"{rule}.")
