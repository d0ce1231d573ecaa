"""Long-tailed image classification with text-driven manifold augmentation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdma_scale.data.epochs import make_loader
    from tdma_scale.inference.model import load_model
    from tdma_scale.kernels.op import augment_features
    from tdma_scale.model.augment import TextAugment

__all__ = ["TextAugment", "augment_features", "load_model", "make_loader"]

_HOMES = {
    "TextAugment": "tdma_scale.model.augment",
    "augment_features": "tdma_scale.kernels.op",
    "load_model": "tdma_scale.inference.model",
    "make_loader": "tdma_scale.data.epochs",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
