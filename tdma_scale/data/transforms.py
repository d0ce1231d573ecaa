"""How images are prepared for a model, and how training varies them."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from tdma_scale.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, require

__all__ = ["IMAGENET_MEAN", "IMAGENET_STD", "ImageAugment", "Preprocessing", "normalize"]


@dataclass(frozen=True)
class ImageAugment:
    """Applied in the order of the fields. "padded" and "none" start from what evaluation sees."""

    crop: str = "resized"  # "resized", "padded" or "none"
    min_area: float = 0.08  # the least share of the image that a resized crop shows
    padding: int = 4  # the most that a padded crop shifts, in output pixels
    flip: bool = True
    rotation: float = 0.0  # the most degrees either way
    trivial_augment: float = 0.0  # scales its magnitudes: 1 is TrivialAugmentWide
    color_jitter: float = 0.0  # brightness, contrast and saturation each vary by up to this share
    cutout: int = 0  # the side of a blanked square, in output pixels

    def __post_init__(self) -> None:
        require(self.crop in ("resized", "padded", "none"), "crop must be resized, padded or none")
        require(0 < self.min_area <= 1, "min_area must be above 0 and at most 1")
        for name in ("padding", "rotation", "trivial_augment", "color_jitter", "cutout"):
            require(getattr(self, name) >= 0, f"{name} must not be negative")

    @property
    def varies(self) -> bool:
        changes = self.flip, self.rotation, self.trivial_augment, self.color_jitter, self.cutout
        return self.crop != "none" or any(changes)


def normalize(pixels: torch.Tensor, preprocessing: Preprocessing) -> torch.Tensor:
    """uint8 [batch, 3, height, width] to the model's input: float32, channels last."""
    return normalize_(as_float(pixels.permute(0, 2, 3, 1)), preprocessing).permute(0, 3, 1, 2)


def as_float(pixels: torch.Tensor) -> torch.Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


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
