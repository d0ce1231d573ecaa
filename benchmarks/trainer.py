"""Our side of the training benchmarks: whole recipes, through the trainer that users run."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tdma_scale.engine.run import run
from tdma_scale.recipe.loading import load_recipe
from tdma_scale.runs.files import RunFiles

PLAIN = ["report=false", "data.eval_split=none", "data.download=none", "data.workers=64"]


def train(recipe: str, overrides: Sequence[str]) -> list[dict[str, Any]]:
    """Run a recipe in a new folder, and return its log."""
    with tempfile.TemporaryDirectory() as output:
        run(load_recipe(recipe, [*PLAIN, *overrides, f"output={output}"]), quiet=True)
        return RunFiles(Path(output)).log()


def window_seconds(log: Sequence[dict[str, Any]]) -> list[float]:
    """The time between each log line and the one before."""
    return [line["images"] / line["images_per_second"] for line in log]
