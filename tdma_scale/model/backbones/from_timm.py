"""Backbones from timm: by architecture, `ARCHITECTURE.WEIGHTS`, `hf-hub:OWNER/NAME` or `local-dir:FOLDER`."""

import difflib
from pathlib import Path
from typing import Any

import timm
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from torch import nn

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.model.backbones.architecture import FACTORY_OPTIONS, Architecture, InputStyle, Weights


def create(
    name: str, pretrained: bool, image_size: int, options: dict[str, Any]
) -> tuple[nn.Module, Architecture, InputStyle]:
    if "num_classes" in options:
        raise UserError("Remove model.options.num_classes: the dataset gives the classes.")
    if name.startswith("local-dir:"):
        name = f"local-dir:{Path(name.removeprefix('local-dir:')).expanduser()}"
    model, settings, saved_options = _look_up(name)
    options = {**saved_options, **options, "num_classes": 0}
    if settings.get("fixed_input_size") or "img_size" in options:
        options["img_size"] = image_size  # timm resamples position embeddings as it loads them
    if pretrained and model == "fbnetc_100":
        options.setdefault("bn_eps", 1e-3)  # the one net that timm builds otherwise when it loads weights
    architecture = Architecture(model, options, "timm", image_size)
    if not pretrained:
        return rebuild(architecture, None), architecture, InputStyle()
    if not any(settings.get(source) for source in ("url", "file", "hf_hub_id")):
        raise UserError(f"timm has no weights for {name}. Set model.pretrained=false, or choose another.")
    style = InputStyle(
        tuple(settings.get("mean", InputStyle.mean)),
        tuple(settings.get("std", InputStyle.std)),
        min(settings.get("crop_pct") or InputStyle.crop_fraction, 1.0),
        "bilinear" if settings.get("interpolation") == "bilinear" else "bicubic",
    )
    return timm.create_model(name, pretrained=True, **options), architecture, style


def rebuild(architecture: Architecture, weights: Weights | None) -> nn.Module:
    require_architecture(architecture.name)
    backbone: nn.Module = timm.create_model(architecture.name, **architecture.options)
    if weights is not None:
        backbone.load_state_dict(weights)
    return backbone


def require_architecture(name: str) -> None:
    """Only a name in timm's registry will do: the other kinds make timm read files or download."""
    if not timm.is_model(name):
        nearest = difflib.get_close_matches(name, [*register.backbone.methods, *timm.list_models()])
        raise UserError(
            f"No backbone is named {name!r}. "
            + (f"Nearest: {', '.join(nearest)}. " if nearest else "")
            + "Use a timm name, open_clip:ARCHITECTURE:WEIGHTS or transformers:OWNER/NAME."
        )


def _look_up(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The architecture, the settings of its weights, and the options that they were saved with."""
    source, colon, place = name.partition(":")
    if colon:
        read = load_model_config_from_hf if source == "hf-hub" else load_model_config_from_path
        settings, model, saved = read(place)
        require_architecture(model)
        return model, settings, {key: saved[key] for key in saved if not key.startswith(FACTORY_OPTIONS)}
    model, _, tag = name.partition(".")
    require_architecture(model)
    tagged = timm.list_models(f"{model}.*", include_tags=True)
    if tag and name not in tagged:
        raise UserError(f"timm has no weights named {name}. It has: {', '.join(tagged) or 'none'}.")
    settings = timm.get_pretrained_cfg(name)
    return model, settings.to_dict() if settings else {}, {}
