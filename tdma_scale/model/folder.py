"""The model folder: `model.safetensors` and `config.json`."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from tdma_scale.errors import UserError
from tdma_scale.files import ordinary_mode, replacing, write_text
from tdma_scale.model.backbones.architecture import Architecture, Weights
from tdma_scale.model.backbones.building import rebuild_backbone, stored_weights
from tdma_scale.model.classifier import Classifier, ModelConfig
from tdma_scale.model.stored import (
    CONFIG_NAME,
    FORMAT,
    RESTORE,
    VERSION,
    WEIGHTS_NAME,
    Arrays,
    damaged_config,
    read_config,
    read_weights,
)

__all__ = [
    "CONFIG_NAME",
    "WEIGHTS_NAME",
    "load_as",
    "load_config",
    "load_model",
    "save_model",
    "write_weights",
]


def save_model(model: Classifier, folder: Path) -> None:
    """The config is written last, so a folder that has one is complete."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = {f"backbone.{name}": tensor for name, tensor in stored_weights(model.backbone).items()}
    with replacing(folder / WEIGHTS_NAME) as temporary:
        write_weights(weights | model.head.state_dict(prefix="head."), temporary)
    config = model.config
    if config.plan is not None and config.plan.backbone != model.backbone_digest():
        config = replace(config, plan=None)
    stored = {"format": FORMAT, "version": VERSION, **asdict(config)}
    write_text(folder / CONFIG_NAME, json.dumps(stored, indent=1) + "\n")


def write_weights(weights: Weights, path: Path) -> None:
    # Copies, because safetensors refuses tensors that share memory, as those of a flat buffer do.
    copies = {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in weights.items()
    }
    try:
        with ordinary_mode(path):
            save_file(copies, path)
    except SafetensorError as error:
        raise OSError(f"Cannot write the weights in {path.parent}: {error}") from error


def load_config(folder: str | Path) -> ModelConfig:
    stored = read_config(folder)
    try:
        fields: dict[str, Any] = {**vars(stored), "architecture": Architecture(**stored.architecture)}
    except TypeError as error:
        raise damaged_config(folder, error) from error
    return ModelConfig(**fields)


def load_model(folder: str | Path) -> Classifier:
    """Load a stage's model, on the CPU and in eval mode. Nothing is downloaded, and none of it is code."""
    return load_as(Classifier, folder)


def load_as[Kind: Classifier](kind: type[Kind], folder: str | Path) -> Kind:
    config = load_config(folder)
    backbone, head = map(_tensors, read_weights(folder, len(config.classes)))
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers do not depend on what it loads
        model = kind(rebuild_backbone(config.architecture, backbone), config)
    try:
        model.head.load_state_dict(head)
    except RuntimeError as error:
        raise UserError(f"The head in {folder} does not fit its backbone. {RESTORE}") from error
    return model.eval()


def _tensors(arrays: Arrays) -> Weights:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
