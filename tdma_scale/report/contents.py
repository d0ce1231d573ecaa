"""What a report shows of a run."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdma_scale.results.metrics import Predictions, Scores
from tdma_scale.shards.format.manifest import ClassName

CALIBRATION_BINS = 15


@dataclass(frozen=True)
class StageData:
    name: str
    scores: Scores
    predictions: Predictions
    norms: NDArray[np.float32]  # of each class's row of the head
    log: list[dict[str, Any]]


@dataclass(frozen=True)
class Confusion:
    true: int
    predicted: int
    share: float  # of the true class's images
    samples: list[int]  # the most confident mistake first


@dataclass(frozen=True)
class TextVectors:
    """A sample of the bank, projected as training last projected it."""

    deltas: NDArray[np.float32]
    delta_attributes: NDArray[np.int64]  # rows of `direct`
    direct: NDArray[np.float32]
    attributes: list[str]


@dataclass(frozen=True)
class RunData:
    name: str
    classes: list[ClassName]
    train_counts: list[int]
    split: str | None
    stages: list[StageData]
    recipe: dict[str, Any]  # by dotted key
    confusions: list[Confusion]  # of the last stage
    thumbnails: dict[int, bytes] = field(default_factory=dict)  # JPEG, by sample
    text: TextVectors | None = None


def worst_confusions(predictions: Predictions, classes: int, most: int) -> list[Confusion]:
    """The commonest mistakes. No matrix of all pairs is made: it would be 512 MB at 8,000 classes."""
    wrong = np.flatnonzero(predictions.labels != predictions.predicted)
    wrong = wrong[np.argsort(-predictions.confidence[wrong], kind="stable")]
    pairs = predictions.labels[wrong].astype(np.int64) * classes + predictions.predicted[wrong]
    distinct, counts = np.unique(pairs, return_counts=True)
    images = np.bincount(predictions.labels, minlength=classes)
    confusions = []
    for rank in np.argsort(-counts, kind="stable")[:most]:
        true, predicted = divmod(int(distinct[rank]), classes)
        samples = wrong[pairs == distinct[rank]].tolist()
        confusions.append(Confusion(true, predicted, len(samples) / images[true], samples))
    return confusions


def calibration(predictions: Predictions) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
    """Mean confidence and accuracy in each bin that has images, and the expected calibration error."""
    bins = np.minimum((predictions.confidence * CALIBRATION_BINS).astype(np.int64), CALIBRATION_BINS - 1)
    images = np.bincount(bins)
    confidence = np.bincount(bins, predictions.confidence)[images > 0]
    correct = np.bincount(bins, predictions.labels == predictions.predicted)[images > 0]
    filled = images[images > 0]
    return confidence / filled, correct / filled, float(np.abs(confidence - correct).sum() / filled.sum())
