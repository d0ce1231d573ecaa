"""Our side of the training benchmarks: whole recipes, through the trainer that users run."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tdma_scale

PLAIN = {"report": False, "data.eval_split": "none", "data.download": "none", "data.workers": 64}


def train(recipe: str, overrides: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Run a recipe in a new folder, with no features kept from before, and return its log."""
    with tempfile.TemporaryDirectory() as folder:
        fresh = {"output": f"{folder}/run", "data.features_dir": f"{folder}/features"}
        tdma_scale.fit(recipe, {**PLAIN, **overrides, **fresh})
        return [json.loads(line) for line in Path(folder, "run/metrics.jsonl").read_text().splitlines()]


def window_seconds(log: Sequence[dict[str, Any]]) -> list[float]:
    """The time between each log line and the one before."""
    return [line["images"] / line["images_per_second"] for line in log]
