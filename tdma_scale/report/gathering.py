"""Gathers what a report shows, from runs' folders, their datasets and their banks."""

import io
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from safetensors import safe_open
from safetensors.torch import load_file

from tdma_scale import register
from tdma_scale.data.preprocessing import Pixels, Preprocessing, decoded
from tdma_scale.errors import UserError
from tdma_scale.files import write_text
from tdma_scale.model.folder import WEIGHTS_NAME, load_config
from tdma_scale.model.stored import CROSS_VALIDATION, PREDICTIONS, TRAINING_STATE, training_state
from tdma_scale.recipe.loading import settings
from tdma_scale.recipe.schema import Recipe
from tdma_scale.report.contents import Picture, RunData, StageData, TextVectors
from tdma_scale.report.ownership import check_replaceable, results_digest
from tdma_scale.report.page import render_report
from tdma_scale.results.predictions import Predictions
from tdma_scale.runs.banks import cached_bank
from tdma_scale.runs.datasets import recipe_dataset
from tdma_scale.runs.files import RunFiles
from tdma_scale.runs.folder import record_faults
from tdma_scale.runs.migration import stored_recipe
from tdma_scale.runs.record import dataset_record, settings_record, start_record
from tdma_scale.shards.auditing import find_duplicates
from tdma_scale.shards.dataset import Dataset
from tdma_scale.shards.format.manifest import ClassName

THUMBNAIL_SIDE = 112
MAPPED_ATTRIBUTES, MAPPED_CLASSES = 10, 50


def write_report(folders: Sequence[Path], output: Path, dataset: Dataset | None = None) -> None:
    """`dataset` is the runs' own, if it is open already."""
    check_replaceable(output)
    folders = list(dict.fromkeys(folder.expanduser().resolve() for folder in folders))
    common = os.path.commonpath([folder.parent for folder in folders])
    runs = [_gather(RunFiles(folder), os.path.relpath(folder, common), dataset) for folder in folders]
    output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output, render_report(runs, results_digest([RunFiles(folder) for folder in folders])))


def _gather(files: RunFiles, name: str, dataset: Dataset | None) -> RunData:
    recipe, finished, log = stored_recipe(files.run()), files.finished_stages(), files.log()
    if not finished:
        raise UserError(f"{files.folder} has no finished stage to report on yet.")
    stages = []
    for stage in finished:
        _check_stage(files, recipe, stage)
        with safe_open(files.folder / stage / WEIGHTS_NAME, "numpy") as weights:
            norms = np.linalg.norm(weights.get_tensor("head.weight"), axis=1)
        predictions = Predictions.load(files.folder / stage / PREDICTIONS)
        lines = [line for line in log if line["stage"] == stage]
        crossed = files.folder / stage / CROSS_VALIDATION
        answers = Predictions.load(crossed) if crossed.exists() else None
        stages.append(StageData(stage, files.scores(stage), predictions, norms, lines, answers))
    config, result = load_config(files.folder / finished[-1]), files.stage_result(finished[-1])
    run = RunData(
        name,
        config.classes,
        config.train_counts,
        result["split"],
        stages,
        {key: value for key, _, value in settings(recipe)},
        training_state(files.folder / finished[-1]).get("log_prior"),
        result.get("compared", []),
        text=_text_vectors(files, recipe, config.classes),
    )
    # The rest of the report does not need a dataset that has moved or changed.
    with suppress(UserError):
        dataset = dataset or recipe_dataset(recipe.data)
        stored, now = (
            result.get("inputs") or files.run()["inputs"],
            dataset_record(dataset.manifest, run.split),
        )
        if all(stored.get(key, digest) == digest for key, digest in now.items()):
            return replace(
                run, copies=find_duplicates(dataset, stored_only=True).copies, picture=_pictures(dataset)
            )
    return run


def _check_stage(files: RunFiles, recipe: Recipe, stage: str) -> None:
    if files.run()["version"] == 1:  # which kept no record for each stage
        return
    here, record = replace(recipe, output=str(files.folder)), settings_record(recipe, stage)
    if recipe.stages[stage].start in recipe.stages:
        record |= start_record(here, stage)
    if faults := record_faults(files, stage, record):
        raise UserError(f"{files.folder / stage} is not this run's work: {'; '.join(faults)}.")


def _pictures(dataset: Dataset) -> Callable[[str, int], Picture | None]:
    origins = cache(dataset.origins)

    @cache
    def picture(split: str, sample: int) -> Picture | None:
        try:
            pixels = decoded(
                dataset.read(split, sample),
                Preprocessing(THUMBNAIL_SIDE, fit="pad", window=dataset.manifest.window),
                shrunk,
            )
        except UserError:
            return None
        Image.fromarray(pixels).save(encoded := io.BytesIO(), "JPEG", quality=80)
        return Picture(origins(split).paths[sample], encoded.getvalue())

    def shrunk(image: Image.Image, _: Preprocessing) -> Pixels:
        return np.array(ImageOps.contain(image, (min(THUMBNAIL_SIDE, max(image.size)),) * 2))

    return picture


def _text_vectors(files: RunFiles, recipe: Recipe, classes: list[ClassName]) -> TextVectors | None:
    augmented = [stage for stage in files.finished_stages() if _draws_from_text(recipe, stage)]
    bank = cached_bank(recipe, classes) if augmented else None
    if bank is None:
        return None
    attributes, chosen = (
        _spread(len(bank.attributes), MAPPED_ATTRIBUTES),
        _spread(len(classes), MAPPED_CLASSES),
    )
    deltas = bank.deltas[chosen[:, None], attributes].flatten(0, 1)  # the first template's
    direct = bank.attribute_embeddings[attributes]
    projection = load_file(files.folder / augmented[-1] / TRAINING_STATE).get("projection")
    if projection is not None and projection.shape[1] == direct.shape[1]:
        deltas, direct = deltas @ projection.T, direct @ projection.T
    owners = np.tile(np.arange(len(attributes)), len(chosen))
    return TextVectors(deltas.numpy(), owners, direct.numpy(), [bank.attributes[one] for one in attributes])


def _draws_from_text(recipe: Recipe, stage: str) -> bool:
    method = register.augmentation.methods.get(
        recipe.stages[stage].augment
    )  # a stored plug-in is never loaded
    return method is not None and method.takes("bank")


def _spread(count: int, most: int) -> torch.Tensor:
    return torch.linspace(0, count - 1, min(count, most)).round().long()
