"""Long-tailed image classification with text-driven manifold augmentation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdma_scale import register
    from tdma_scale.data.epochs import make_loader
    from tdma_scale.engine.fitting import fit
    from tdma_scale.inference.model import load_model
    from tdma_scale.kernels.op import augment_features
    from tdma_scale.methods.stages.kind import StageKind
    from tdma_scale.model.augment import TextAugment

__all__ = ["StageKind", "TextAugment", "augment_features", "fit", "load_model", "make_loader", "register"]

_HOMES = {
    "StageKind": "tdma_scale.methods.stages.kind",
    "fit": "tdma_scale.engine.fitting",
    "TextAugment": "tdma_scale.model.augment",
    "augment_features": "tdma_scale.kernels.op",
    "load_model": "tdma_scale.inference.model",
    "make_loader": "tdma_scale.data.epochs",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name == "register":
        return import_module("tdma_scale.register")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
