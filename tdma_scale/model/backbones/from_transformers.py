"""Vision models from transformers, and the image towers of its CLIP and SigLIP."""

import difflib
import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from tdma_scale.errors import UserError
from tdma_scale.model.backbones.architecture import Architecture, InputStyle, Weights
from tdma_scale.text.load_encoder import _transformers_unattended

_PROJECTED_CLIP = "CLIPVisionModelWithProjection"
# Their pooler is a dense layer that published checkpoints leave out or never trained.
_READ_AT_CLASS_TOKEN = ("vit", "deit")
_BILINEAR = 2  # as Pillow numbers it


class VisionModel(nn.Module):
    """A transformers model with images in and one tensor of pooled features out."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        config = model.config
        if type(model).__name__ == _PROJECTED_CLIP:
            self.num_features = config.projection_dim
        else:
            self.num_features = (getattr(config, "hidden_sizes", None) or [config.hidden_size])[-1]
        lists = [(name, module) for name, module in self.named_modules() if isinstance(module, nn.ModuleList)]
        self.feature_info = [
            {"module": f"{name}.{depth}"} for name, layers in lists[:1] for depth in range(len(layers))
        ]

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images)
        pooled: Tensor | None = output.get("image_embeds", output.get("pooler_output"))
        if pooled is not None:
            return pooled.flatten(1)
        hidden: Tensor = output.last_hidden_state
        if hidden.ndim == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.model.config.model_type in _READ_AT_CLASS_TOKEN else hidden.mean(1)

    def checkpoint_weights(self) -> Weights:
        """transformers renames its layers between releases, but always reads its published checkpoints."""
        weights = revert_weight_conversion(self.model, self.model.state_dict())
        return {f"model.{key}": value for key, value in weights.items()}


def create(
    name: str, pretrained: bool, image_size: int, options: dict[str, Any]
) -> tuple[nn.Module, Architecture, InputStyle]:
    name = str(Path(name).expanduser()) if name.startswith("~") else name
    with _transformers_unattended():
        model_class, settings = _look_up(name)
        for key in options.keys() - settings.keys():
            nearest = ", ".join(difflib.get_close_matches(key, settings, cutoff=0))
            raise UserError(f"model.options.{key} is not a setting of {name}. Nearest: {nearest}.")
        settings |= options
        if "mask_ratio" in settings:  # a masked autoencoder would go on hiding most of each image
            raise UserError(f"{name} masks its input. Use its timm form, such as vit_base_patch16_224.mae.")
        resized = settings | {"image_size": image_size} if "image_size" in settings else settings
        architecture = Architecture(model_class.__name__, resized, "transformers", image_size)
        if not pretrained:
            return rebuild(architecture, None), architecture, InputStyle()
        style = _input_style(name)
        published = _load(model_class, name, settings, None)
        weights = published.state_dict() | _position_embeddings(published, image_size)
        # Loaded again, so that it has the new size and no memory of the checkpoint's own key prefix.
        return VisionModel(_load(model_class, None, resized, weights)), architecture, style


def rebuild(architecture: Architecture, weights: Weights | None) -> nn.Module:
    with _transformers_unattended():
        model_class = getattr(transformers, architecture.name)
        _require_vision_model(model_class, architecture.name)
        if weights is None:
            return VisionModel(model_class(**_arguments(model_class, architecture.options)))
        weights = {key.removeprefix("model."): value for key, value in weights.items()}
        return VisionModel(_load(model_class, None, architecture.options, weights))


def _look_up(name: str) -> tuple[Any, dict[str, Any]]:
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    projected = config.model_type == "clip" or _PROJECTED_CLIP in (config.architectures or ())
    if config.model_type == "clip":
        config.vision_config.projection_dim = config.projection_dim
    if config.model_type in ("clip", "siglip"):
        config = config.vision_config
    model_class = getattr(transformers, _PROJECTED_CLIP) if projected else None
    model_class = model_class or transformers.MODEL_MAPPING.get(type(config), None)
    _require_vision_model(model_class, name)
    return model_class, _layer_settings(type(config), json.loads(config.to_json_string(use_diff=False)))


def _require_vision_model(model_class: Any, name: str) -> None:
    is_model = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    if not (
        is_model
        and model_class.main_input_name == "pixel_values"
        and not model_class.config_class.sub_configs  # these can name further models to fetch
    ):
        raise UserError(f"{name} is not a plain vision model, such as a ViT, DINOv2, Swin, ResNet or CLIP.")
    if model_class.__name__.startswith("Timm"):
        raise UserError(
            f"{name} is a timm model. Put hf-hub: before its name, or local-dir: before a folder."
        )


def _layer_settings(config_class: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """Only the model's own settings. Those common to all models can name code and kernels to fetch."""
    own = config_class().to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
    return {key: value for key, value in settings.items() if key in own}


def _arguments(model_class: Any, settings: dict[str, Any]) -> dict[str, Any]:
    config = model_class.config_class(**_layer_settings(model_class.config_class, settings))
    optional_pooler = "add_pooling_layer" in inspect.signature(model_class.__init__).parameters
    if optional_pooler and config.model_type in (*_READ_AT_CLASS_TOKEN, "ijepa"):
        return {"config": config, "add_pooling_layer": False}
    return {"config": config}


def _load(model_class: Any, name: str | None, settings: dict[str, Any], weights: Weights | None) -> Any:
    model, report = model_class.from_pretrained(
        name,
        state_dict=weights,
        dtype=torch.float32,
        weights_only=True,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **_arguments(model_class, settings),
    )
    # transformers would fill these with random numbers and go on.
    unfit = sorted([*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])])
    if unfit:
        raise ValueError(f"weights are missing or have another shape at this size: {', '.join(unfit[:3])}")
    return model


def _position_embeddings(model: Any, image_size: int) -> Weights:
    """Resampled once, by the model's own rule, where it would do so at every step."""
    native = getattr(model.config, "image_size", image_size)
    resampled = {}
    for name, module in model.named_modules():
        if native == image_size or not hasattr(module, "interpolate_pos_encoding"):
            continue
        for key, table in module.named_parameters(prefix=name):
            if "position_embedding" in key:
                patch = model.config.patch_size
                tokens = table.shape[-2] - (native // patch) ** 2 + (image_size // patch) ** 2
                blank = table.new_empty(1, tokens, table.shape[-1])
                new = module.interpolate_pos_encoding(blank, image_size, image_size)
                resampled[key] = new.detach().reshape(*table.shape[:-2], tokens, -1).contiguous()
    return resampled


def _input_style(name: str) -> InputStyle:
    if Path(name).is_dir() and not any(Path(name).glob("*processor_config.json")):
        raise UserError(
            f"{name} has no preprocessor_config.json, so the input that its weights expect is unknown. "
            "Save the model's image processor there too."
        )
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False).to_dict()
    side = processor["size"].get("shortest_edge") or processor["size"]["height"]
    crop_fraction = 1.0
    if processor.get("crop_pct") and side < 384:  # ConvNeXt's processor crops only below that
        crop_fraction = processor["crop_pct"]
    elif processor.get("do_center_crop"):
        crop_fraction = min(processor["crop_size"]["height"] / side, 1.0)
    normalised = processor.get("do_normalize")
    return InputStyle(
        tuple(processor["image_mean"]) if normalised else (0.0, 0.0, 0.0),
        tuple(processor["image_std"]) if normalised else (1.0, 1.0, 1.0),
        crop_fraction,
        "bilinear" if processor.get("resample") == _BILINEAR else "bicubic",
    )
