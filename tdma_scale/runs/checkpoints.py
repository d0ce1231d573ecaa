"""Checkpoints: one safetensors file each, the same under every engine and number of processes."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tdma_scale.errors import UserError
from tdma_scale.files import ordinary_mode, replacing
from tdma_scale.terminal import remarks

FORMAT = "tdma_scale.checkpoint"
VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    step: int  # steps taken
    weights: dict[str, Tensor]
    moments: dict[str, Tensor]
    progress: dict[str, Any]  # the loader's state, and what has been measured since the last log line


class Checkpoints:
    """One stage's checkpoints."""

    def __init__(self, folder: Path, stage: str) -> None:
        self._folder, self._stage = folder, stage
        self._divergence = folder / f"{stage}.nan"

    def paths(self) -> list[Path]:
        """Newest first."""
        return sorted(self._folder.glob(f"{self._stage}.*.safetensors"), reverse=True)

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        tensors = {f"weights/{name}": tensor for name, tensor in checkpoint.weights.items()}
        tensors |= {f"moments/{name}": tensor for name, tensor in checkpoint.moments.items()}
        header = {"version": VERSION, "step": checkpoint.step, "progress": checkpoint.progress}
        self._folder.mkdir(exist_ok=True)
        with (
            replacing(self._folder / f"{self._stage}.{checkpoint.step:010}.safetensors") as temporary,
            ordinary_mode(temporary),
        ):
            save_file(tensors, temporary, metadata={FORMAT: json.dumps(header)})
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
                return _read(path)
            except SafetensorError:
                remarks.print(f"{path} is damaged. It is set aside, and its steps are taken again.")
                path.replace(path.with_suffix(".damaged"))
        return None


def _read(path: Path) -> Checkpoint:
    with safe_open(path, "pt") as stored:
        header = json.loads(stored.metadata()[FORMAT])
        if header["version"] > VERSION:
            raise UserError(f"{path} has format version {header['version']}. Upgrade tdma-scale.")
        sections: dict[str, dict[str, Tensor]] = {"weights": {}, "moments": {}}
        for key in stored.keys():  # noqa: SIM118 (not a dict)
            section, _, name = key.partition("/")
            sections[section][name] = stored.get_tensor(key)
    return Checkpoint(header["step"], progress=header["progress"], **sections)
