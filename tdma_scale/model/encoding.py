"""Running a backbone in PyTorch."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def batch_norms(module: nn.Module) -> Iterator[_BatchNorm]:
    return (layer for layer in module.modules() if isinstance(layer, _BatchNorm))


def encode(backbone: nn.Module, images: Tensor, dtype: torch.dtype) -> Tensor:
    """fp32 features, computed in `dtype`."""
    with torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32):
        features: Tensor = backbone(images)
    return features.float()
