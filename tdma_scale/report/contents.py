"""What a report shows of a run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdma_scale.results.metrics import Scores, mistakes
from tdma_scale.results.predictions import Predictions
from tdma_scale.shards.auditing import Duplicates
from tdma_scale.shards.format.manifest import ClassName


@dataclass(frozen=True)
class StageData:
    name: str
    scores: Scores
    predictions: Predictions
    norms: NDArray[np.float32]  # of each class's row of the head
    log: list[dict[str, Any]]
    cross_validated: Predictions | None = None  # of the training images


@dataclass(frozen=True)
class Picture:
    path: str
    jpeg: bytes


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
    log_prior: NDArray[np.float64] | None = None  # that the last stage's head holds
    compared: list[dict[str, Any]] = field(default_factory=list)  # by the last stage
    copies: Duplicates | None = None  # None if the dataset cannot be opened
    picture: Callable[[str, int], Picture | None] = lambda split, sample: None
    text: TextVectors | None = None


def worst_confusions(predictions: Predictions, classes: int, most: int) -> list[Confusion]:
    wrong, images = surest_mistakes(predictions), np.bincount(predictions.labels)
    return [
        Confusion(true, predicted, count / images[true], wrong[same].tolist())
        for true, predicted, count in mistakes(predictions, classes)[:most]
        for same in [(predictions.labels[wrong] == true) & (predictions.predicted[wrong] == predicted)]
    ]


def surest_mistakes(predictions: Predictions) -> NDArray[np.int64]:
    wrong = np.flatnonzero(~predictions.right)
    return wrong[np.argsort(-predictions.confidence[wrong], kind="stable")]
