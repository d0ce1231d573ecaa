"""Accuracy over all images and over the many-, medium- and few-shot classes."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from tdma_scale.files import ordinary_mode

GROUPS = ("many", "medium", "few")
ACCURACIES = ("all", *GROUPS)
Scores = dict[str, float | None]  # ACCURACIES in percent, then samples and seconds


def shot_groups(train_counts: Sequence[int]) -> dict[str, NDArray[np.bool_]]:
    """Which classes are in each group."""
    counts = np.asarray(train_counts)
    return {"many": counts > 100, "medium": (counts >= 20) & (counts <= 100), "few": counts < 20}


@dataclass(frozen=True)
class Predictions:
    """One row per image of a split, in its index's order, with classes in the model's order."""

    labels: NDArray[np.int32]
    predicted: NDArray[np.int32]
    confidence: NDArray[np.float32]

    def class_accuracies(self, classes: int) -> NDArray[np.float64]:
        """In percent; NaN for a class that the split lacks."""
        correct = np.bincount(self.labels[self.labels == self.predicted], minlength=classes)
        images = np.bincount(self.labels, minlength=classes)
        return np.where(images > 0, 100 * correct / np.maximum(images, 1), np.nan)

    def scores(self, train_counts: Sequence[int], seconds: float) -> Scores:
        """`all` is the mean over images, and a group's accuracy the mean over its classes."""
        by_class = self.class_accuracies(len(train_counts))
        members = {"all": 100.0 * (self.labels == self.predicted)} | {
            group: by_class[chosen & ~np.isnan(by_class)]
            for group, chosen in shot_groups(train_counts).items()
        }
        means = {name: round(float(part.mean()), 4) if len(part) else None for name, part in members.items()}
        return means | {"samples": len(self.labels), "seconds": round(seconds, 2)}

    def save(self, path: Path) -> None:
        columns = {column.name: getattr(self, column.name) for column in fields(self)}
        with ordinary_mode(path):
            save_file(columns, path, metadata={"format": "tdma_scale.predictions/1"})

    @classmethod
    def load(cls, path: Path) -> "Predictions":
        return cls(**load_file(path))
