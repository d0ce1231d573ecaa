"""Backbones by name: modules that turn images into pooled features.

Each library has a module with the same two functions: `create`, from a recipe's name, and `rebuild`,
from an `Architecture`. They are imported on demand, since each library takes seconds to import.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.model.backbones.architecture import Architecture, InputStyle, Weights, refuse_factory_options

LIBRARIES = ("timm", "open_clip", "transformers", "joined")


def create_backbone(
    name: str, *, pretrained: bool, image_size: int, options: dict[str, Any]
) -> tuple[nn.Module, Architecture, InputStyle]:
    """The backbone that a recipe names."""
    library, model = _library_of(name.strip())
    with _explaining(f"Cannot build the backbone {name}", "Check model.backbone and model.options."):
        options = json.loads(json.dumps(options))  # as config.json will give them back
        refuse_factory_options(options)
        if library in LIBRARIES:
            backbone, architecture, style = _module_for(library).create(
                model, pretrained, image_size, options
            )
        else:
            architecture = Architecture(model, options, library, image_size)
            backbone = _registered(architecture, pretrained)
            style = InputStyle(**getattr(backbone, "input_style", {}))
    _finish(backbone, architecture)
    origin = architecture.pretrained_from or name
    return backbone, replace(architecture, pretrained_from=origin if pretrained else None), style


def rebuild_backbone(architecture: Architecture, weights: Weights | None = None) -> nn.Module:
    """The backbone again, with random weights or with what `stored_weights` gave. Downloads nothing."""
    remedy = "Its files are damaged, or a newer tdma-scale wrote them."
    with _explaining(f"Cannot build the stored backbone {architecture.name}", remedy):
        if architecture.library != "transformers":  # which keeps only the settings that it knows
            refuse_factory_options(architecture.options)
        if architecture.library in ("built_in", "plugin"):
            backbone = _registered(architecture, pretrained=False)
            if weights is not None:
                backbone.load_state_dict(weights)
        else:
            backbone = _module_for(architecture.library).rebuild(architecture, weights)
    _finish(backbone, architecture)
    return backbone


def stored_weights(backbone: nn.Module) -> Weights:
    """The weights under names that later versions of the backbone's library will still read."""
    weights: Weights = getattr(backbone, "checkpoint_weights", backbone.state_dict)()
    return weights


def feature_width(backbone: Any) -> int:
    # A CLIP tower that runs as a timm net has its projection where the classifier would be.
    projected = getattr(backbone, "num_classes", 0)
    return int(projected or getattr(backbone, "head_hidden_size", None) or backbone.num_features)


def hidden_layers(backbone: Any) -> list[nn.Module]:
    """The modules, in order, whose outputs are the backbone's successive hidden states."""
    names = [layer["module"] for layer in getattr(backbone, "feature_info", ()) if layer["module"]]
    if not names:
        raise UserError("This backbone names no hidden layers, which manifold_mixup and `depths` need.")
    return [backbone.get_submodule(name) for name in dict.fromkeys(names)]


def trial_pass(backbone: Any) -> Tensor:
    """The features of one blank image. It moves no statistics and draws no random numbers."""
    modes = [(module, module.training) for module in backbone.modules()]
    side = getattr(backbone, "input_side", Architecture.image_size)
    try:
        features: Tensor = backbone.eval()(next(backbone.parameters()).new_zeros(1, 3, side, side))
        return features
    finally:
        backbone.train()  # some timm layers cache tensors in eval mode, and drop them here
        for module, training in modes:
            module.training = training


def _library_of(name: str) -> tuple[str, str]:
    prefix, colon, rest = name.partition(":")
    if method := register.backbone.methods.get(name):
        return "plugin" if method.source else "built_in", name
    if name == "joined" or (colon and prefix in LIBRARIES):
        return prefix, rest
    if prefix in ("hf-hub", "local-dir"):
        return "timm", name
    # With no prefix, a name means what it means as a text encoder.
    if colon or Path(name, "open_clip_config.json").expanduser().is_file():
        return "open_clip", name
    return "transformers" if "/" in name else "timm", name


def _registered(architecture: Architecture, pretrained: bool) -> nn.Module:
    name, outside = architecture.name, architecture.library == "plugin"
    method = register.backbone.methods.get(name) if outside else register.backbone.built_in[name]
    if method is None or (outside and not method.source):
        raise UserError(
            f"This model's backbone, {name}, is a plug-in. Name its file with --plugin or in the recipe's "
            "`plugins`, or import it first."
        )
    if pretrained and not method.takes("pretrained"):
        raise UserError(
            f"{name} has no pretrained weights. Choose a backbone that has some, such as "
            "resnet18.a1_in1k, or train it with model.pretrained=false and a stage of `train: all`."
        )
    method.check(architecture.options, "model.options")
    backbone: Any = method.build(
        architecture.options, image_size=architecture.image_size, pretrained=pretrained
    )
    if method.source:
        backbone.plugin_source, backbone.input_side = method.source, architecture.image_size
        with torch.no_grad():
            backbone.num_features = trial_pass(backbone).shape[-1]
    return cast(nn.Module, backbone)


def _module_for(library: str) -> Any:
    if library not in LIBRARIES:
        raise ValueError(f"unknown library {library!r}")
    return import_module(f"tdma_scale.model.backbones.from_{library}")


def _finish(backbone: Any, architecture: Architecture) -> None:
    """Prove that the backbone runs, and make buffers of parameters that it uses in neither mode.

    DDP stops at a trainable parameter that gets no gradient, such as DINOv2's mask token.
    """
    side = backbone.input_side = architecture.image_size
    with _explaining(
        f"The backbone {architecture.name} does not run on {side}-pixel images",
        "Change data.image_size or model.options.",
    ):
        with torch.enable_grad():
            features = trial_pass(backbone.train())
        if features.shape != (1, feature_width(backbone)):
            raise ValueError(f"it gives features of shape {list(features.shape[1:])}, not a pooled vector")
    if features.grad_fn is None:  # under inference mode, where nothing will train
        return
    used = _leaves(features)
    if not used.issuperset(backbone.parameters()):
        used |= _used_in_training(backbone)
    for module in backbone.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in used:
                delattr(module, name)
                module.register_buffer(name, parameter.detach())


def _used_in_training(backbone: Any) -> set[Tensor]:
    """Called in training mode. It leaves the statistics and the random numbers as they were."""
    side, buffers = backbone.input_side, {name: buffer.clone() for name, buffer in backbone.named_buffers()}
    images = next(backbone.parameters()).new_zeros(2, 3, side, side)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        return _leaves(torch.func.functional_call(backbone, buffers, images))


def _leaves(output: Tensor) -> set[Tensor]:
    seen: set[Any] = set()
    waiting: list[Any] = [output.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting.extend(source for source, _ in node.next_functions)
    return {node.variable for node in seen if hasattr(node, "variable")}


@contextmanager
def _explaining(failure: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub, three libraries and each file format have errors of their own
        message = " ".join(str(error).split())
        # The libraries' own advice in these two cases is to switch the protection off.
        if "trust_remote_code" in message or "weights_only" in message:
            raise UserError(f"{failure}: that would run code from its files, which is never done.") from error
        if isinstance(error, OSError) or type(error).__module__.startswith(("huggingface_hub", "httpx")):
            remedy = "Check its name and the network. With no network, download it elsewhere to a folder."
        raise UserError(f"{failure}: {type(error).__name__}: {message[:400]}\n{remedy}") from error
