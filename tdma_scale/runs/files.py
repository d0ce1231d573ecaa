"""Reading a run's folder: its names, its record, its stages' results and its log."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tdma_scale.errors import UserError

FORMAT = "tdma_scale.run"
VERSION = 1

RECORD = "run.json"  # the resolved recipe and the checksums of its inputs
RECIPE = "recipe.yaml"
LOG = "metrics.jsonl"
RESULTS = "results.json"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
TRACKING = "tracking"
# In a stage's folder, beside the model:
STAGE_RESULT = "result.json"
PREDICTIONS = "predictions.safetensors"
TRAINING_STATE = "training.safetensors"  # `log_prior`, and `projection` once one has been learned


@dataclass(frozen=True)
class RunFiles:
    folder: Path

    def record(self) -> dict[str, Any]:
        path = self.folder / RECORD
        if not path.is_file():
            raise UserError(f"{self.folder} is not a run's output folder: it has no {RECORD}.")
        try:
            record: dict[str, Any] = json.loads(path.read_bytes())
            version = record["version"]
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{path} is damaged, or is not ours. Choose another output.") from None
        if version > VERSION:
            raise UserError(f"{path} has format version {version}. Upgrade tdma-scale.")
        return record

    def is_finished(self, stage: str) -> bool:
        return (self.folder / stage / STAGE_RESULT).is_file()

    def stage_result(self, stage: str) -> dict[str, Any]:
        """`scores`, with the `split`, `steps`, `processes` and `engine` behind them."""
        result: dict[str, Any] = json.loads((self.folder / stage / STAGE_RESULT).read_bytes())
        return result

    def finished_stages(self) -> list[str]:
        return [stage for stage in self.record()["recipe"]["stages"] if self.is_finished(stage)]

    def log(self) -> list[dict[str, Any]]:
        """The whole lines of `metrics.jsonl`; a power cut can leave part of one after them."""
        path = self.folder / LOG
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines if b"\0" not in line]
