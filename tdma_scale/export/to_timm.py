"""A model as a folder that timm opens."""

import json
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn

from tdma_scale.errors import UserError
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.folder import CONFIG_NAME, WEIGHTS_NAME, write_weights

CROP_MODES = {"crop": "center", "squash": "squash"}  # in timm's words


def write_timm(model: Classifier, offsets: Tensor, folder: Path) -> nn.Module:
    """Returns the network as timm reads it back."""
    config, preprocessing = model.config, model.config.preprocessing
    name, options, trunk = _as_timm(model)
    obstacles = {
        f"is a {config.architecture.name}": trunk is None,
        "averages over flips": config.flip_average,
        # timm's "border" mode rounds the margins otherwise, and so shifts some pictures by a pixel.
        "pads its pictures": preprocessing.fit not in CROP_MODES,
        "reads images of more than 8 bits through a window": preprocessing.window is not None,
    }
    if cause := next(filter(obstacles.get, obstacles), None):
        raise UserError(f"This model {cause}, which timm cannot reproduce. Use --format onnx.")
    projected = options.pop("num_classes", 0)
    network: Any = timm.create_model(name, num_classes=len(config.classes), **options)
    weight, bias, weights = model.head.weight, model.head.bias, trunk.state_dict()
    if projected:  # CLIP's projection stands where timm has its classifier
        weight, bias = weight @ weights.pop("head.weight"), model.head(weights.pop("head.bias"))
    network.load_state_dict(weights, strict=False)
    _set_classifiers(network, weight, bias + offsets)
    write_weights(network.state_dict(), folder / WEIGHTS_NAME)
    settings = {
        **{key: network.pretrained_cfg.get(key) for key in ("first_conv", "classifier", "fixed_input_size")},
        "num_classes": len(config.classes),
        "input_size": [3, preprocessing.image_size, preprocessing.image_size],
        "interpolation": preprocessing.interpolation,
        "crop_pct": preprocessing.crop_fraction if preprocessing.fit == "crop" else 1.0,
        "crop_mode": CROP_MODES[preprocessing.fit],
        "mean": preprocessing.mean,
        "std": preprocessing.std,
    }
    stored = {
        "architecture": name,
        "num_classes": len(config.classes),
        "num_features": network.num_features,
        "label_names": [one.id for one in config.classes],
        "label_descriptions": {one.id: one.text for one in config.classes},
        "model_args": options,
        "pretrained_cfg": settings,
    }
    (folder / CONFIG_NAME).write_text(json.dumps(stored, indent=1) + "\n", encoding="utf-8")
    loaded: nn.Module = timm.create_model(f"local-dir:{folder}", pretrained=True)
    return loaded.eval()


def _as_timm(model: Classifier) -> tuple[str, dict[str, Any], Any]:
    """The timm network that the backbone is, or that it only wraps, as SigLIP's tower does."""
    architecture, backbone = model.config.architecture, model.backbone
    if architecture.library == "timm":
        return architecture.name, dict(architecture.options), backbone
    tower = architecture.options.get("vision_cfg", {}) if architecture.library == "open_clip" else {}
    if tower.get("timm_pool") == "map" and tower.get("timm_proj") == "none":
        return (
            tower["timm_model_name"],
            {"img_size": architecture.image_size},
            backbone.get_submodule("visual.trunk"),
        )
    return "", {}, None


@torch.no_grad()
def _set_classifiers(network: Any, weight: Tensor, bias: Tensor) -> None:
    """A distilled net has two classifiers, whose outputs it averages."""
    found = network.get_classifier()
    for classifier in found if isinstance(found, tuple) else [found]:
        for layer in classifier.modules():
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.numel() == weight.numel():
                layer.weight.copy_(weight.view_as(layer.weight))
                if layer.bias is not None:
                    layer.bias.copy_(bias)
