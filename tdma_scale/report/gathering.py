"""Gathers what a report shows, from runs' folders, their datasets and their banks."""

import io
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import ImageOps
from safetensors import safe_open
from safetensors.torch import load_file

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.files import write_text
from tdma_scale.model.folder import WEIGHTS_NAME, load_config
from tdma_scale.recipe.loading import settings
from tdma_scale.recipe.schema import Recipe
from tdma_scale.report.contents import RunData, StageData, TextVectors, worst_confusions
from tdma_scale.report.ownership import check_replaceable, results_digest
from tdma_scale.report.page import render_report
from tdma_scale.results.metrics import Predictions
from tdma_scale.runs.banks import cached_bank
from tdma_scale.runs.datasets import recipe_dataset
from tdma_scale.runs.files import PREDICTIONS, TRAINING_STATE, RunFiles
from tdma_scale.runs.folder import record_faults
from tdma_scale.runs.migration import stored_recipe
from tdma_scale.runs.record import dataset_record, settings_record, start_record
from tdma_scale.shards.dataset import Dataset
from tdma_scale.shards.format.manifest import ClassName
from tdma_scale.shards.images import open_upright_rgb

CONFUSIONS, THUMBNAILS, THUMBNAIL_SIDE = 12, 5, 96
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
        stages.append(StageData(stage, files.stage_result(stage)["scores"], predictions, norms, lines))
    config, split = load_config(files.folder / finished[-1]), files.stage_result(finished[-1])["split"]
    confusions = worst_confusions(stages[-1].predictions, len(config.classes), CONFUSIONS)
    samples = [sample for confusion in confusions for sample in confusion.samples[:THUMBNAILS]]
    return RunData(
        name,
        config.classes,
        config.train_counts,
        split,
        stages,
        {key: value for key, _, value in settings(recipe)},
        confusions,
        _thumbnails(files, recipe, dataset, split, samples) if samples else {},
        _text_vectors(files, recipe, config.classes),
    )


def _check_stage(files: RunFiles, recipe: Recipe, stage: str) -> None:
    if files.run()["version"] == 1:  # which kept no record for each stage
        return
    here, record = replace(recipe, output=str(files.folder)), settings_record(recipe, stage)
    if recipe.stages[stage].start in recipe.stages:
        record |= start_record(here, stage)
    if faults := record_faults(files, stage, record):
        raise UserError(f"{files.folder / stage} is not this run's work: {'; '.join(faults)}.")


def _thumbnails(
    files: RunFiles, recipe: Recipe, dataset: Dataset | None, split: str, samples: list[int]
) -> dict[int, bytes]:
    """None at all if the dataset has moved or changed: the rest of the report does not need it."""
    thumbnails = {}
    try:
        dataset = dataset or recipe_dataset(recipe.data)
        stored = files.stage_result(files.finished_stages()[-1]).get("inputs") or files.run()["inputs"]
        if any(
            stored.get(name, digest) != digest
            for name, digest in dataset_record(dataset.manifest, split).items()
        ):
            return {}
        for sample in samples:
            image, encoded = (
                open_upright_rgb(dataset.read(split, sample), dataset.manifest.window),
                io.BytesIO(),
            )
            ImageOps.fit(image, (min(THUMBNAIL_SIDE, *image.size),) * 2).save(encoded, "JPEG", quality=85)
            thumbnails[sample] = encoded.getvalue()
    except UserError:
        return {}
    return thumbnails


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
