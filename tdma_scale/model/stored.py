"""Reading a model folder without PyTorch, which takes longer to import than a photo takes to label."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file

from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.errors import UserError
from tdma_scale.shards.format.manifest import ClassName

FORMAT = "tdma_scale.model"
VERSION = 2
WEIGHTS_NAME = "model.safetensors"
CONFIG_NAME = "config.json"
# Beside those two, in the folder of a run's stage:
PREDICTIONS = "predictions.safetensors"
CROSS_VALIDATION = "cross_validation.safetensors"
NOVELTY = "novelty.safetensors"
TRAINING_STATE = "training.safetensors"  # `log_prior`, and `projection` or `text` if the stage had one
RESTORE = "Copy the model folder again, or train it again."
QUANTIZED = ("int8", "mixed")  # the quickest first
PRECISIONS = (*QUANTIZED, "auto", "fp32")
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Plan:
    """The precision at which a model was scored, and so at which it predicts."""

    precision: str  # "fp32"; "auto", which is half precision on a GPU; or on a CPU one of QUANTIZED
    backbone: str  # the digest of the weights for which this was chosen

    def __post_init__(self) -> None:
        if self.precision not in PRECISIONS:
            raise ValueError(f"unknown precision {self.precision!r}")


def planned_precision(plan: Plan | None, digest: str, asked: str) -> str:
    """fp32 if that is asked for, and otherwise the plan's, unless the backbone has changed since."""
    if asked == "fp32":
        return asked
    return plan.precision if plan is not None and plan.backbone == digest else "auto"


@dataclass(frozen=True)
class StoredConfig:
    architecture: dict[str, Any]
    classes: list[ClassName]
    train_counts: list[int]
    preprocessing: Preprocessing
    flip_average: bool
    plan: Plan | None


def read_config(folder: str | Path) -> StoredConfig:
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
        raise damaged_config(folder, error) from error


def damaged_config(folder: str | Path, error: Exception) -> UserError:
    return UserError(f"{Path(folder, CONFIG_NAME)} is damaged ({type(error).__name__}: {error}). {RESTORE}")


def read_weights(folder: str | Path, classes: int) -> tuple[Arrays, Arrays]:
    """The backbone's weights and the head's."""
    return dict(_weights_under("backbone.", folder)), read_head(folder, classes)


def read_head(folder: str | Path, classes: int) -> Arrays:
    head = dict(_weights_under("head.", folder))
    shapes = {name: (array.ndim, array.shape[:1]) for name, array in head.items()}
    if shapes != {"weight": (2, (classes,)), "bias": (1, (classes,))}:
        path = Path(folder, WEIGHTS_NAME).expanduser()
        raise UserError(f"The head in {path} does not fit the classes in its config. {RESTORE}")
    return head


def backbone_digest(folder: str | Path) -> str:
    """What `weights_digest` gives for the loaded backbone. It holds one array at a time."""
    digest = hashlib.sha256()
    for name, array in _weights_under("backbone.", folder):
        digest.update(f"{name} torch.{array.dtype} {list(array.shape)}".encode())
        digest.update(array.ravel().data)
    return digest.hexdigest()


def training_state(folder: str | Path) -> Arrays:
    path = Path(folder, TRAINING_STATE).expanduser()
    try:
        return load_file(path) if path.exists() else {}
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). {RESTORE}") from error


def held_log_prior(folder: Path, classes: int) -> NDArray[np.float64]:
    """How much more common than an even share the head takes each class to be, as a logarithm."""
    held = training_state(folder).get("log_prior")
    if held is None or held.shape != (classes,):
        raise UserError(
            f"{folder} lacks {TRAINING_STATE}, which holds its prior. Copy the stage's whole folder."
        )
    return held.astype(np.float64)


def _parse(stored: dict[str, Any]) -> StoredConfig:
    config = StoredConfig(
        dict(stored["architecture"]),
        [ClassName(**name) for name in stored["classes"]],
        [int(count) for count in stored["train_counts"]],
        Preprocessing(**stored["preprocessing"]),
        bool(stored["flip_average"]),
        Plan(**stored["plan"]) if stored.get("plan") else None,
    )
    if len(config.classes) != len(config.train_counts):
        raise ValueError("classes and train_counts differ in length")
    return config


def _weights_under(prefix: str, folder: str | Path) -> Iterator[tuple[str, NDArray[Any]]]:
    """In the order of their names, which lose the prefix."""
    path = Path(folder, WEIGHTS_NAME).expanduser()
    try:
        with safe_open(path, "numpy") as file:
            for name in sorted(name for name in file.keys() if name.startswith(prefix)):  # noqa: SIM118
                if np.isnan(array := file.get_tensor(name)).any():
                    raise UserError(
                        f"The weights in {path} hold NaN, first in {name}: the training diverged, or the "
                        "file is damaged. Train it again with a lower lr."
                    )
                yield name.removeprefix(prefix), array
    except (SafetensorError, FileNotFoundError, TypeError) as error:
        raise UserError(f"{path} is missing or damaged ({error}). {RESTORE}") from error


def _not_a_model(folder: Path) -> UserError:
    if not folder.exists():
        return UserError(f"There is no folder {folder}. Give a stage's folder, such as runs/demo/crt.")
    stages = sorted(path.parent for path in folder.glob(f"*/{WEIGHTS_NAME}"))
    stages = [stage for stage in stages if (stage / CONFIG_NAME).is_file()]
    if stages:
        listed = "".join(f"\n  {stage}" for stage in stages)
        return UserError(f"{folder} holds a model for each stage. Give one of:{listed}")
    return UserError(f"{folder} is not a tdma_scale model. Give a stage's folder, such as runs/demo/crt.")
