"""What is known of a backbone apart from its weights."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tdma_scale.errors import UserError

Weights = dict[str, Tensor]
# How the names of timm's factory arguments begin. They read files, download, or change the output.
FACTORY_OPTIONS = ("pretrained", "checkpoint_path", "cache_dir", "features_only", "device", "dtype")


@dataclass(frozen=True)
class Architecture:
    """All it takes to build a backbone again, offline and without its weights. Stored in `config.json`."""

    name: str  # a built-in net, a timm architecture, an open_clip model or a transformers class
    options: dict[str, Any] = field(default_factory=dict)  # the constructor's, as JSON
    library: str = "built_in"  # or plugin, timm, open_clip, transformers
    image_size: int = 224
    pretrained_from: str | None = field(default=None, compare=False)  # for credit; never opened again


@dataclass(frozen=True)
class InputStyle:
    """The preprocessing that a backbone's weights expect."""

    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"


def refuse_factory_options(options: dict[str, Any]) -> None:
    for key in options:
        if key.startswith(FACTORY_OPTIONS):
            raise UserError(f"{key} cannot be among a backbone's options, which only describe its layers.")
