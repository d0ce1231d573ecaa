"""The model folder: `model.safetensors` and `config.json`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tdma_scale.data.transforms import Preprocessing
from tdma_scale.errors import UserError
from tdma_scale.files import ordinary_mode, replacing, write_text
from tdma_scale.model.backbones.architecture import Architecture, Weights
from tdma_scale.model.backbones.building import rebuild_backbone, stored_weights
from tdma_scale.model.classifier import Classifier, ModelConfig
from tdma_scale.shards.format.manifest import ClassName

FORMAT = "tdma_scale.model"
VERSION = 1
WEIGHTS_NAME = "model.safetensors"
CONFIG_NAME = "config.json"
_RESTORE = "Copy the model folder again, or train it again."


def save_model(model: Classifier, folder: Path) -> None:
    """The config is written last, so a folder that has one is complete."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = {f"backbone.{name}": tensor for name, tensor in stored_weights(model.backbone).items()}
    with replacing(folder / WEIGHTS_NAME) as temporary:
        write_weights(weights | model.head.state_dict(prefix="head."), temporary)
    stored = {"format": FORMAT, "version": VERSION, **asdict(model.config)}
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
    path = Path(folder, CONFIG_NAME).expanduser()
    if not path.is_file():
        raise _not_a_model(path.parent)
    try:
        stored = json.loads(path.read_bytes())
        if stored.get("format") != FORMAT:
            raise _not_a_model(path.parent)
        if stored["version"] > VERSION:
            raise UserError(f"{path} has format version {stored['version']}. Upgrade tdma-scale.")
        return _parse(stored)
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({type(error).__name__}: {error}). {_RESTORE}") from error


def load_model(folder: str | Path) -> Classifier:
    """Load a stage's model, on the CPU and in eval mode. Nothing is downloaded, and none of it is code."""
    config = load_config(folder)
    path = Path(folder, WEIGHTS_NAME).expanduser()
    try:
        weights = load_file(path)
    except (SafetensorError, FileNotFoundError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). {_RESTORE}") from error
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers do not depend on what it loads
        model = Classifier(rebuild_backbone(config.architecture, _under("backbone.", weights)), config)
    try:
        model.head.load_state_dict(_under("head.", weights))
    except RuntimeError as error:
        raise UserError(f"The head in {path} does not fit the classes in its config. {_RESTORE}") from error
    return model.eval()


def _parse(stored: dict[str, Any]) -> ModelConfig:
    settings = stored["preprocessing"]
    config = ModelConfig(
        Architecture(**stored["architecture"]),
        [ClassName(**name) for name in stored["classes"]],
        [int(count) for count in stored["train_counts"]],
        Preprocessing(**settings | {"mean": tuple(settings["mean"]), "std": tuple(settings["std"])}),
        bool(stored["flip_average"]),
    )
    if len(config.classes) != len(config.train_counts):
        raise ValueError("classes and train_counts differ in length")
    return config


def _under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}


def _not_a_model(folder: Path) -> UserError:
    if not folder.exists():
        return UserError(f"There is no folder {folder}. Give a stage's folder, such as runs/demo/crt.")
    stages = sorted(path.parent for path in folder.glob(f"*/{WEIGHTS_NAME}"))
    stages = [stage for stage in stages if (stage / CONFIG_NAME).is_file()]
    if stages:
        listed = "".join(f"\n  {stage}" for stage in stages)
        return UserError(f"{folder} holds a model for each stage. Give one of:{listed}")
    return UserError(f"{folder} is not a tdma_scale model. Give a stage's folder, such as runs/demo/crt.")
