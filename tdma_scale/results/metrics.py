"""Scores of a set of answers, in percent: over images, over classes, and by how common a class is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdma_scale.results.predictions import Predictions

GROUPS = ("many", "medium", "few")
ACCURACIES = ("all", *GROUPS)
CALIBRATION_BINS = 15
FEWEST_IMAGES = 10  # with fewer, a class's recall is not known to within about 30 points
Z = 1.96  # intervals hold 95%
RESAMPLES = 200
Scores = dict[str, Any]  # see docs/formats.md
Values = NDArray[np.float64]


def shot_groups(train_counts: Sequence[int]) -> dict[str, NDArray[np.bool_]]:
    """Which classes are in each group."""
    counts = np.asarray(train_counts)
    return {"many": counts > 100, "medium": (counts >= 20) & (counts <= 100), "few": counts < 20}


def scores(predictions: Predictions, train_counts: Sequence[int], seconds: float) -> Scores:
    """`all` is the mean over images. `balanced`, and a group's accuracy, are means over classes."""
    by_class = recalls(predictions, len(train_counts))
    present = ~np.isnan(by_class)
    support, answered, right = _counts(predictions, len(train_counts))
    members = {
        "all": 100.0 * predictions.right,
        **{group: by_class[chosen & present] for group, chosen in shot_groups(train_counts).items()},
        "balanced": by_class[present],
        "macro_f1": _f1(support, answered, right),
    }
    found: Scores = {name: _rounded(part.mean()) if len(part) else None for name, part in members.items()}
    more = dict.fromkeys(("ece", "intervals", "commonest"))
    if support.any():
        share = support[np.argmax(train_counts)] / support.sum()
        more = {
            "ece": _rounded(100 * calibration(predictions)[2]),
            "intervals": _intervals(predictions, len(train_counts), found),
            "commonest": {
                "all": _rounded(100 * share),
                "balanced": _rounded(100 * (share > 0) / present.sum()),
            },
        }
    return found | more | {"samples": len(predictions.labels), "seconds": round(seconds, 2)}


def recalls(predictions: Predictions, classes: int) -> Values:
    """NaN for a class that has no image here."""
    support, _, right = _counts(predictions, classes)
    return np.where(support > 0, 100 * right / np.maximum(support, 1), np.nan)


def class_scores(predictions: Predictions, ids: Sequence[str]) -> list[dict[str, Any]]:
    """A class that is never answered has a precision of 0, as in scikit-learn, and likewise its recall."""
    taken_for: dict[int, str] = {}
    for true, predicted, _ in mistakes(predictions, len(ids)):
        taken_for.setdefault(true, ids[predicted])
    counts = np.stack(_counts(predictions, len(ids)), 1).tolist()
    return [
        {
            "id": ids[number],
            "support": support,
            "precision": _rounded(100 * right / max(answered, 1)),
            "recall": _rounded(100 * right / max(support, 1)),
            "taken_for": taken_for.get(number),
            "too_few": support < FEWEST_IMAGES,
        }
        for number, (support, answered, right) in enumerate(counts)
    ]


def mistakes(predictions: Predictions, classes: int) -> list[list[int]]:
    """True class, answer and count, the commonest first. A matrix would be 512 MB at 8,000 classes."""
    pairs = _pairs(predictions, classes)
    pairs = pairs[:, pairs[0] != pairs[1]]
    rows: list[list[int]] = pairs[:, np.argsort(-pairs[2], kind="stable")].T.tolist()
    return rows


def confusion_matrix(predictions: Predictions, classes: int) -> NDArray[np.int32]:
    """A row for each true class, and a column for each answer."""
    matrix, (true, predicted, counts) = np.zeros((classes, classes), np.int32), _pairs(predictions, classes)
    matrix[true, predicted] = counts
    return matrix


def calibration(predictions: Predictions) -> tuple[Values, Values, float]:
    """Mean confidence and accuracy in each bin that has images, and the expected calibration error."""
    bins = np.minimum((predictions.confidence * CALIBRATION_BINS).astype(np.int64), CALIBRATION_BINS - 1)
    images = np.bincount(bins)
    confidence = np.bincount(bins, predictions.confidence)[images > 0]
    correct = np.bincount(bins, predictions.right)[images > 0]
    filled = images[images > 0]
    return confidence / filled, correct / filled, float(np.abs(confidence - correct).sum() / filled.sum())


def _intervals(predictions: Predictions, classes: int, found: Scores) -> dict[str, list[float]]:
    support, _, right = _counts(predictions, classes)
    images, share = support.sum(), right.sum() / support.sum()
    centre = (share + Z**2 / (2 * images)) / (1 + Z**2 / images)  # Wilson's
    reach = Z * np.sqrt(share * (1 - share) / images + (Z / (2 * images)) ** 2) / (1 + Z**2 / images)
    # Smoothed, or a class whose two images are both right would seem certain.
    sizes, smoothed = support[support > 0], ((right + 0.5) / (support + 1))[support > 0]
    balanced = 100 * Z * np.sqrt((smoothed * (1 - smoothed) / sizes).sum()) / len(sizes)
    (true, predicted, counts), random = _pairs(predictions, classes), np.random.default_rng(0)
    sides = (true, 1), (predicted, 1), (true, true == predicted)
    resampled = [
        _f1(*(np.bincount(owners, drawn * counted, classes) for owners, counted in sides))
        for drawn in random.multinomial(images, counts / images, RESAMPLES)
    ]
    f1 = Z * np.std([each.mean() for each in resampled])
    spans = {
        "all": (100 * centre, 100 * reach),
        "balanced": (found["balanced"], balanced),
        "macro_f1": (found["macro_f1"], f1 or balanced),  # resampling finds no doubt in a perfect score
    }
    return {
        name: [_rounded(max(at - by, 0)), _rounded(min(at + by, 100))] for name, (at, by) in spans.items()
    }


def _counts(predictions: Predictions, classes: int) -> tuple[NDArray[np.int64], ...]:
    """For each class: its images, the answers that name it, and those that are right."""
    columns = predictions.labels, predictions.predicted, predictions.labels[predictions.right]
    return tuple(np.bincount(column, minlength=classes) for column in columns)


def _pairs(predictions: Predictions, classes: int) -> NDArray[np.int64]:
    codes = predictions.labels.astype(np.int64) * classes + predictions.predicted
    distinct, counts = np.unique(codes, return_counts=True)
    return np.stack([*np.divmod(distinct, classes), counts])


def _f1(support: NDArray[Any], answered: NDArray[Any], right: NDArray[Any]) -> Values:
    """Of each class that has an image or an answer."""
    seen = support + answered > 0
    f1: Values = 200 * right[seen] / (support + answered)[seen]
    return f1


def _rounded(value: Any) -> float:
    return round(float(value), 4)
