"""Checkpoints: one safetensors file each, the same under every engine and number of processes."""

import json
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tdma_scale.errors import UserError
from tdma_scale.files import ordinary_mode, replacing
from tdma_scale.terminal import remarks

FORMAT = "tdma_scale.checkpoint"
VERSION = 2
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Checkpoint:
    step: int = 0  # steps taken
    inputs: dict[str, Any] = field(default_factory=dict)  # the stage's record
    weights: Tensors = field(default_factory=dict)
    optimizer: dict[str, Any] = field(default_factory=dict)  # its state, by parameter name
    progress: dict[str, Any] = field(default_factory=dict)  # the loader's state, and sums not yet logged
    statistics: Tensors = field(default_factory=dict)  # BatchNorm's, under which features were cached
    rank_buffers: list[Tensors] = field(default_factory=list)  # where a rank's differ from the first's


class Checkpoints:
    """One stage's checkpoints."""

    def __init__(self, folder: Path, stage: str) -> None:
        self._folder, self._stage = folder, stage
        self._divergence = folder / f"{stage}.nan"

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self._folder.glob(f"{self._stage}.{'[0-9]' * 10}.safetensors"), reverse=True)

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        self._folder.mkdir(exist_ok=True)
        write_checkpoint(checkpoint, self._folder / f"{self._stage}.{checkpoint.step:010}.safetensors")
        self._divergence.unlink(missing_ok=True)
        self.prune(keep)

    def prune(self, keep: int) -> None:
        for path in self.paths()[keep:]:
            path.unlink()

    def note_divergence(self) -> None:
        """These checkpoints lead to NaN, so they should not hold the stage to its settings."""
        if self.paths():
            self._divergence.touch()

    def diverged(self) -> bool:
        return self._divergence.exists()

    def set_aside(self) -> None:
        for path in self.paths():
            path.replace(path.with_suffix(".diverged"))
        self._divergence.unlink()

    def newest(self) -> Checkpoint | None:
        for path in self.paths():
            try:
                return read_checkpoint(path)
            except (SafetensorError, json.JSONDecodeError, KeyError):
                remarks.print(f"{path} is damaged. It is set aside, and its steps are taken again.")
                path.replace(path.with_suffix(".damaged"))
        return None


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    tensors: Tensors = {}
    parts = {
        part.name: _pack(getattr(checkpoint, part.name), part.name, tensors) for part in fields(checkpoint)
    }
    with replacing(path) as temporary, ordinary_mode(temporary):
        save_file(tensors, temporary, metadata={FORMAT: json.dumps({"version": VERSION, **parts})})


def read_checkpoint(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as stored:
        header = json.loads((stored.metadata() or {})[FORMAT])
        if (version := header.pop("version")) > VERSION:
            raise UserError(f"{path} has format version {version}. Upgrade tdma-scale.")
        tensors = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118 (not a dict)
    return Checkpoint(**_unpack(header, tensors)) if version > 1 else _from_version_1(header, tensors)


def _pack(value: Any, path: str, tensors: Tensors) -> Any:
    """`value` as JSON, with its tensors moved to `tensors`. An optimizer's state may have any shape."""
    match value:
        case Tensor():
            tensors[path] = value
            return {"$tensor": path}
        case dict() if all(isinstance(key, str) for key in value):
            return {key: _pack(inner, f"{path}/{key}", tensors) for key, inner in value.items()}
        case list() | tuple():
            items = [_pack(inner, f"{path}/{number}", tensors) for number, inner in enumerate(value)]
            return items if isinstance(value, list) else {"$tuple": items}
        case None | str() | int() | float():
            return value
    raise UserError(f"A checkpoint holds tensors, numbers and text, but {path} is a {type(value).__name__}.")


def _unpack(value: Any, tensors: Tensors) -> Any:
    match value:
        case {"$tensor": path}:
            return tensors[path]
        case {"$tuple": items}:
            return tuple(_unpack(items, tensors))
        case dict():
            return {key: _unpack(inner, tensors) for key, inner in value.items()}
        case list():
            return [_unpack(inner, tensors) for inner in value]
    return value


def _from_version_1(header: dict[str, Any], tensors: Tensors) -> Checkpoint:
    weights: Tensors = {}
    state: dict[str, Tensors] = {}
    for key, tensor in tensors.items():
        match key.split("/"):
            case ["weights", name]:
                weights[name] = tensor
            case [_, part, name]:
                steps = {"step": torch.tensor(float(header["step"]))} if part == "exp_avg" else {}
                state.setdefault(name, {}).update({part: tensor, **steps})
    progress = header["progress"]
    *sums, seconds, waiting = progress["window"]
    terms = dict(zip(("loss", "clean_loss", "augmented_loss", "train_accuracy", "images"), sums, strict=True))
    if not terms["augmented_loss"]:
        del terms["clean_loss"], terms["augmented_loss"]
    progress["window"] = terms | {"seconds": seconds, "waiting": waiting}
    return Checkpoint(header["step"], weights=weights, optimizer={"state": state}, progress=progress)
