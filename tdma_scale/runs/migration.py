"""Gives the stages and checkpoints of a version 1 run the records that they lack."""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from safetensors import SafetensorError

from tdma_scale.errors import UserError
from tdma_scale.files import write_text
from tdma_scale.recipe.loading import parse_recipe
from tdma_scale.recipe.schema import Recipe
from tdma_scale.runs import files as names
from tdma_scale.runs.checkpoints import Checkpoints, read_checkpoint, write_checkpoint
from tdma_scale.runs.files import RunFiles
from tdma_scale.runs.record import plugins_record, settings_record


def stored_recipe(run: dict[str, Any]) -> Recipe:
    recipe = parse_recipe(run["recipe"])
    return cropping(recipe) if run["version"] == 1 else recipe


def cropping(recipe: Recipe) -> Recipe:
    """Version 1 always cropped, so a run that it began goes on doing so."""
    return replace(recipe, data=replace(recipe.data, fit="crop")) if recipe.data.fit == "auto" else recipe


def began_as_version_1(files: RunFiles) -> bool:
    with suppress(UserError):  # no run, or one that will be refused in its turn
        return bool(files.run().get("began_as", 1) == 1)
    return False


def migrate(files: RunFiles) -> bool:
    """Whether there was any work to keep. A kill in the middle leaves a run that can be migrated again."""
    run, kept = files.run(), False
    recipe = stored_recipe(run)
    for stage in recipe.stages:
        record = settings_record(recipe, stage) | plugins_record(stage, []) | run["inputs"]
        if files.is_finished(stage):
            result, kept = {"inputs": record} | files.stage_result(stage), True
            write_text(files.folder / stage / names.STAGE_RESULT, json.dumps(result, indent=1) + "\n")
        for path in Checkpoints(files.folder / names.CHECKPOINTS, stage).paths():
            with suppress(SafetensorError):  # a damaged one is set aside when it is wanted
                checkpoint, kept = read_checkpoint(path), True
                write_checkpoint(replace(checkpoint, inputs=checkpoint.inputs or record), path)
    return kept
