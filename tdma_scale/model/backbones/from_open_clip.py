"""Image towers of open_clip models. A feature is what `encode_image` gives, in the text tower's space.

CLIP's plain ViT runs as the same net in timm. There its attention is made of `nn.Linear`s, which LoRA
adapts cheaply, and the trained model opens without open_clip.
"""

import difflib
import json
from pathlib import Path
from typing import Any

import open_clip
from huggingface_hub import hf_hub_download
from open_clip.factory import _find_checkpoint_in_dir, load_state_dict
from open_clip.model import CLIPVisionCfg, _build_vision_tower, resize_pos_embed
from open_clip.pretrained import download_pretrained, download_pretrained_from_hf
from timm.models.vision_transformer import checkpoint_filter_fn
from torch import Tensor, nn

from tdma_scale.errors import UserError
from tdma_scale.model.backbones import from_timm as timm_backbones
from tdma_scale.model.backbones.architecture import Architecture, InputStyle, Weights, refuse_factory_options
from tdma_scale.text.encoder_name import EncoderName, parse_encoder

CONFIG_NAME = "open_clip_config.json"
_PLAIN_VIT_SETTINGS = {"image_size", "patch_size", "layers", "width", "head_width", "mlp_ratio"}


class ImageTower(nn.Module):
    """Any tower but the plain ViT: a ResNet, a timm trunk, or a ViT with a pooler of its own."""

    def __init__(self, visual: Any, width: int) -> None:
        super().__init__()
        self.visual, self.num_features = visual, width
        if hasattr(visual, "trunk"):
            layers = [f"trunk.{layer['module']}" for layer in getattr(visual.trunk, "feature_info", ())]
        elif hasattr(visual, "transformer"):
            layers = [f"transformer.resblocks.{depth}" for depth in range(len(visual.transformer.resblocks))]
        else:
            layers = ["layer1", "layer2", "layer3", "layer4"]
        self.feature_info = [{"module": f"visual.{layer}"} for layer in layers]

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.visual(images)
        return features


def create(
    name: str, pretrained: bool, image_size: int, options: dict[str, Any]
) -> tuple[nn.Module, Architecture, InputStyle]:
    parsed = _parse(name)
    config, settings = _look_up(parsed)
    tower = {
        "embed_dim": config["embed_dim"],
        "vision_cfg": {**config["vision_cfg"], **options},
        # open_clip itself only warns when the weights were trained with another activation.
        "quick_gelu": bool(config.get("quick_gelu") or settings.get("quick_gelu")),
    }
    architecture = _as_timm(tower, image_size) or Architecture(
        parsed.model, json.loads(json.dumps(tower)), "open_clip", image_size
    )
    in_timm = architecture.library == "timm"
    if not pretrained:
        return (
            (timm_backbones.rebuild if in_timm else rebuild)(architecture, None),
            architecture,
            InputStyle(),
        )

    stored = load_state_dict(_checkpoint(parsed, settings), weights_only=True)
    weights = {key: value.float() for key, value in stored.items() if key.startswith("visual.")}
    backbone: Any
    if in_timm:
        backbone = timm_backbones.rebuild(architecture, None)
        backbone.load_state_dict(checkpoint_filter_fn(weights, backbone))
    else:
        backbone = _build(architecture)
        resize_pos_embed(weights, backbone)
        backbone.load_state_dict(weights)
        _resize_trunk(backbone, image_size)
    style = InputStyle(
        tuple(settings.get("mean") or open_clip.OPENAI_DATASET_MEAN),
        tuple(settings.get("std") or open_clip.OPENAI_DATASET_STD),
        1.0,
        "bilinear" if settings.get("interpolation") == "bilinear" else "bicubic",
    )
    return backbone, architecture, style


def rebuild(architecture: Architecture, weights: Weights | None) -> nn.Module:
    backbone = _build(architecture)
    _resize_trunk(backbone, architecture.image_size)
    if weights is not None:
        backbone.load_state_dict(weights)
    return backbone


def _build(architecture: Architecture) -> ImageTower:
    tower = architecture.options
    vision = {**tower["vision_cfg"], "image_size": architecture.image_size, "output_tokens": False}
    if vision.get("timm_model_name"):
        timm_backbones.require_architecture(vision["timm_model_name"])
        refuse_factory_options(vision.get("timm_model_kwargs") or {})
        vision["timm_model_pretrained"] = False
    visual = _build_vision_tower(tower["embed_dim"], CLIPVisionCfg(**vision), tower["quick_gelu"])
    return ImageTower(visual, tower["embed_dim"])


def _resize_trunk(backbone: ImageTower, image_size: int) -> None:
    """A timm trunk is built at the size of its weights, whatever the tower is told."""
    if hasattr(backbone.visual, "set_input_size"):
        backbone.visual.set_input_size(image_size)


def _as_timm(tower: dict[str, Any], image_size: int) -> Architecture | None:
    vision = CLIPVisionCfg(**tower["vision_cfg"])
    if not (tower["vision_cfg"].keys() <= _PLAIN_VIT_SETTINGS and isinstance(vision.layers, int)):
        return None
    options = {
        "img_size": image_size,
        "patch_size": vision.patch_size,
        "embed_dim": vision.width,
        "depth": vision.layers,
        "num_heads": vision.width // vision.head_width,
        "mlp_ratio": vision.mlp_ratio,
        "act_layer": "quick_gelu" if tower["quick_gelu"] else "gelu",
        "num_classes": tower["embed_dim"],
    }
    return Architecture("vit_base_patch16_clip_224", options, "timm", image_size)


def _parse(name: str) -> EncoderName:
    """As the text encoder is named, or with a slash before the weights."""
    folder = Path(name.removeprefix("local-dir:")).expanduser()
    if name.startswith(("local-dir:", "/", ".", "~")) or folder.is_dir():
        return EncoderName(f"local-dir:{folder}", local=folder)
    model, _, tag = name.rpartition("/")
    if ":" not in name and model in open_clip.list_models():
        return EncoderName(model, tag)
    return parse_encoder(name)


def _look_up(name: EncoderName) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model's config, and the settings of its weights."""
    source, _, place = name.model.partition(":")
    if source in ("hf-hub", "local-dir"):
        path = hf_hub_download(place, CONFIG_NAME) if source == "hf-hub" else Path(place, CONFIG_NAME)
        stored = json.loads(Path(path).read_bytes())
        return stored["model_cfg"], stored.get("preprocess_cfg", {})
    model = name.model.replace("/", "-")
    if model not in open_clip.list_models():
        nearest = difflib.get_close_matches(model, open_clip.list_models(), cutoff=0)
        raise UserError(f"open_clip has no architecture named {name.model!r}. Nearest: {', '.join(nearest)}.")
    settings = open_clip.get_pretrained_cfg(model, name.weights)
    if name.weights and not (settings or name.local):
        raise _no_such_weights(name)
    return open_clip.get_model_config(model), settings


def _checkpoint(name: EncoderName, settings: dict[str, Any]) -> str:
    source, _, place = name.model.partition(":")
    if source == "hf-hub":
        return str(download_pretrained_from_hf(place))
    if source == "local-dir":
        found = _find_checkpoint_in_dir(Path(place))
        if found is None:
            raise UserError(f"The backbone's folder {place} holds no weights.")
        return str(found)
    if not name.weights:
        raise _no_such_weights(name)
    return name.weights if name.local else str(download_pretrained(settings))


def _no_such_weights(name: EncoderName) -> UserError:
    tags = ", ".join(open_clip.list_pretrained_tags_by_model(name.model.replace("/", "-"))) or "none"
    return UserError(f"Name the backbone as open_clip:{name.model}:WEIGHTS, with a file or one of: {tags}.")
