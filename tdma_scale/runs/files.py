"""Reading a run's folder: its names, its recipe, its stages' results and its log."""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tdma_scale.errors import UserError
from tdma_scale.model.stored import PREDICTIONS, read_config
from tdma_scale.results.metrics import Scores, scores
from tdma_scale.results.predictions import Predictions

FORMAT = "tdma_scale.run"
VERSION = 2

RUN = "run.json"  # the resolved recipe; it marks the folder as ours
RECIPE = "recipe.yaml"
LOG = "metrics.jsonl"
RESULTS = "results.json"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
TRACKING = "tracking"
# In a stage's folder, beside the model:
STAGE_RESULT = "result.json"


@dataclass(frozen=True)
class RunFiles:
    folder: Path

    def run(self) -> dict[str, Any]:
        path = self.folder / RUN
        if not path.is_file():
            raise UserError(f"{self.folder} is not a run's output folder: it has no {RUN}.")
        with suppress(json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            run: dict[str, Any] = json.loads(path.read_bytes())
            if run["format"] == FORMAT and run["version"] > VERSION:
                raise UserError(f"{path} has format version {run['version']}. Upgrade tdma-scale.")
            if run["format"] == FORMAT and isinstance(run["recipe"], dict):
                return run
        raise UserError(f"{path} is damaged, or is another tool's. It is left alone: choose another output.")

    def is_finished(self, stage: str) -> bool:
        return (self.folder / stage / STAGE_RESULT).is_file()

    def stage_result(self, stage: str) -> dict[str, Any]:
        """`scores`; `split`, `steps`, `processes` and `engine`; recorded `inputs`; digests of `files`."""
        path = self.folder / stage / STAGE_RESULT
        with suppress(ValueError):
            if isinstance(result := json.loads(path.read_bytes()), dict) and "scores" in result:
                return result
        raise UserError(
            f"{path} is damaged, or is another tool's. Move its folder away, or set another output."
        )

    def scores(self, stage: str) -> Scores:
        """Those that 0.1.0 did not store are computed from its answers."""
        stored: Scores = self.stage_result(stage)["scores"]
        if "balanced" in stored:
            return stored
        answers, config = (
            Predictions.load(self.folder / stage / PREDICTIONS),
            read_config(self.folder / stage),
        )
        return scores(answers, config.train_counts, 0) | stored

    def finished_stages(self) -> list[str]:
        return [stage for stage in self.run()["recipe"]["stages"] if self.is_finished(stage)]

    def log(self) -> list[dict[str, Any]]:
        """The whole lines of `metrics.jsonl`; a power cut can leave part of one after them."""
        path = self.folder / LOG
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines if b"\0" not in line]
