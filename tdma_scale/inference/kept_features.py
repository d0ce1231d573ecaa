"""A frozen backbone's features on disk, so that many heads can be tried for the price of one pass."""

import hashlib
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from safetensors.torch import load_file
from torch import Tensor, nn

from tdma_scale.files import replacing
from tdma_scale.model.folder import write_weights

VERSION = 1  # part of the name: raise it when the same inputs would give other features, beyond rounding


def features_path(folder: Path, backbone: nn.Module, samples: NDArray[np.int64], *settings: object) -> Path:
    """A name made of everything that determines the features."""
    digest = hashlib.sha256(repr((VERSION, *settings)).encode() + samples.tobytes())
    for name, tensor in sorted(backbone.state_dict().items()):
        digest.update(name.encode())
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return folder / f"{digest.hexdigest()[:32]}.safetensors"


def read_features(path: Path) -> Tensor:
    return load_file(path)["features"]


def write_features(path: Path, features: Tensor) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as temporary:
        write_weights({"features": features}, temporary)
