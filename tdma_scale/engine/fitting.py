"""`fit`: the `train` command, for Python."""

import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tdma_scale.distributed.stopping import Stopped
from tdma_scale.engine.run import run
from tdma_scale.recipe.loading import load_recipe


def fit(recipe: str | Path, overrides: Mapping[str, Any] | Sequence[str] | None = None) -> dict[str, Any]:
    """Run a recipe, or resume it, and return what its `results.json` holds.

    `overrides` maps dotted keys to values, as in `{"stages.crt.lr": 0.1}`.
    """
    try:
        return run(load_recipe(recipe, overrides or {}))
    except Stopped as stop:
        if stop.code == 128 + signal.SIGINT:  # a notebook's stop button is no reason to exit
            raise KeyboardInterrupt from None
        raise
