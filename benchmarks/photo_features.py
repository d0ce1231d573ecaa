"""The features that `benchmarks.photo_sets --keep FOLDER` has left, for experiments on the head alone."""

import argparse
import os
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.frozen import PHOTO_SETS
from tdma_scale.distributed.processes import Processes
from tdma_scale.inference.examples import training_examples
from tdma_scale.inference.reader import Reader
from tdma_scale.model.folder import load_model
from tdma_scale.model.stored import training_state
from tdma_scale.probe.fitting import Examples
from tdma_scale.probe.folds import Numbers
from tdma_scale.shards.dataset import open_dataset

SEEDS = range(3)


@dataclass(frozen=True)
class PhotoSet:
    names: list[str]
    train: Examples
    test: torch.Tensor
    test_labels: Numbers

    def rarest_third(self) -> Numbers:
        return np.bincount(self.train.labels).argsort(kind="stable")[: round(len(self.names) / 3)]

    def only(self, rows: Numbers) -> Examples:
        train = self.train
        return replace(
            train, features=train.features[rows], labels=train.labels[rows], groups=train.groups[rows]
        )


def kept_sets(description: str | None) -> dict[str, PhotoSet]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("kept", type=Path, help="the folder of `benchmarks.photo_sets --keep`")
    kept = parser.parse_args().kept / "finetune"
    return {name: _open(kept / name) for name in PHOTO_SETS if (kept / name).is_dir()}


def print_table(sets: Iterable[str], rows: dict[str, dict[str, list[float]]], digits: int = 1) -> None:
    """Each cell is a mean, with the standard deviation of its repeats."""
    print(f"| | {' | '.join(sets := list(sets))} | mean |\n| --- |{' ---: |' * (len(sets) + 1)}")
    for title, row in rows.items():
        means = [statistics.fmean(row[name]) for name in sets]
        spreads = [
            f" ± {statistics.stdev(row[name]):.{digits}f}" if len(row[name]) > 1 else "" for name in sets
        ]
        cells = [f"{mean:.{digits}f}{spread}" for mean, spread in zip(means, spreads, strict=True)]
        print(f"| {title} | {' | '.join(cells)} | {statistics.fmean(means):.{digits}f} |")
    print(flush=True)


def _open(folder: Path) -> PhotoSet:
    os.environ["TDMA_SCALE_CACHE"] = str(folder / "cache")
    model, dataset = load_model(folder / "run/head"), open_dataset(folder / "data")
    reader, labels = Reader(dataset, Processes(), 2, precision="fast"), dataset.index("test").label
    text = torch.from_numpy(training_state(folder / "run/head")["text"])
    train = replace(training_examples(reader, model, folder.name, torch.float32), text=text, joint=True)
    test = reader.scoring_features(model, "test", np.arange(len(labels)))
    return PhotoSet([name.text for name in model.config.classes], train, test, labels.astype(np.int64))
