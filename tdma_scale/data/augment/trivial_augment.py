"""TrivialAugmentWide (Müller and Hutter, 2021): one operation an image, at a random one of 31 magnitudes.

It is torchvision's, but for whole batches in which each image has its own magnitude.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdma_scale.data.augment.pixel_ops import send, warp

_WARPS = ("ShearY", "ShearX", "TranslateY", "TranslateX", "Rotate")
_BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
_COLOURS = (*_BLENDS, "Posterize", "Solarize", "AutoContrast", "Equalize")
OPERATIONS = (*_WARPS, *_COLOURS, "Identity")
MAGNITUDES = 31
# The greatest magnitudes. A shift is in pixels, whatever the image's size.
_SHEAR, _SHIFT, _DEGREES, _BLEND, _LOST_BITS = 0.99, 32, 135, 0.99, 6


def trivial_augment(pixels: Tensor, operations: NDArray[np.int64], levels: NDArray[np.float64]) -> Tensor:
    """Vary uint8 [batch, size, size, 3]. `operations` index `OPERATIONS`, and `levels` run from -1 to 1."""
    varied = pixels.clone()
    if len(rows := np.flatnonzero(operations < len(_WARPS))):
        chosen = send(rows, torch.int64, pixels.device)
        varied[chosen] = warp(pixels[chosen], _maps(operations[rows], levels[rows], pixels.shape[1]))
    for number, name in enumerate(_COLOURS, len(_WARPS)):
        if len(rows := np.flatnonzero(operations == number)):
            chosen = send(rows, torch.int64, pixels.device)
            images = _recoloured(name, pixels[chosen].permute(0, 3, 1, 2), levels[rows, None, None, None])
            varied[chosen] = images.permute(0, 2, 3, 1)
    return varied


def _maps(operations: NDArray[np.int64], levels: NDArray[np.float64], size: int) -> NDArray[np.float64]:
    """As `warp` takes them. A shear holds the top left corner still, and a rotation the centre."""
    most = np.diag([_SHEAR, _SHEAR, _SHIFT, _SHIFT, np.radians(_DEGREES)])
    shear_y, shear_x, down, right, angle = (most[operations] * levels[:, None]).T
    cos, sin = np.cos(angle), np.sin(angle)
    source_row = [cos, shear_y + sin, shear_y * size / 2 - np.trunc(down)]
    source_column = [shear_x - sin, cos, shear_x * size / 2 - np.trunc(right)]
    return np.array([source_row, source_column])


def _recoloured(name: str, images: Tensor, levels: NDArray[np.float64]) -> Tensor:
    """uint8 [batch, 3, size, size]."""
    from torchvision.transforms.v2 import functional

    def blended_with(base: Tensor | int) -> Tensor:
        factors = send(1 + _BLEND * levels, torch.float32, images.device)
        return (base + factors * (images.float() - base)).clamp_(0, 255).to(torch.uint8)

    shares = np.abs(levels).clip(max=1)
    match name:
        case "Brightness":
            return blended_with(0)
        case "Color":
            return blended_with(functional.rgb_to_grayscale(images))
        case "Contrast":
            return blended_with(functional.rgb_to_grayscale(images).float().mean((2, 3), keepdim=True))
        case "Sharpness":
            with torch.autocast(images.device.type, enabled=False):
                return blended_with(functional.adjust_sharpness(images, 0))
        case "Posterize":
            return images & send(256 - 2 ** np.rint(_LOST_BITS * shares), torch.uint8, images.device)
        case "Solarize":
            return images.where(images < send(255 * (1 - shares), torch.float32, images.device), 255 - images)
    stretched: Tensor = (functional.autocontrast if name == "AutoContrast" else functional.equalize)(images)
    return stretched
