"""Operating points: the score from which to act, and what that costs, read from held-out answers."""

import numpy as np
from numpy.typing import NDArray

from tdma_scale.results.predictions import Predictions

Weights = NDArray[np.float64]


def image_weights(answers: Predictions, prior: Weights) -> Weights:
    """How much each image counts, if classes are as common as `prior` says."""
    return prior[answers.labels] / np.bincount(answers.labels)[answers.labels]


def threshold_to_find(answers: Predictions, sought: int, percent: float) -> float | None:
    """The score that a new image of the class reaches that often. None if too few images show it."""
    own = np.sort(answers.chance_of(sought)[answers.labels == sought])
    # A new image is as likely to fall in any of the gaps between these, of which there is one more.
    missed = int((len(own) + 1) * (100 - percent) / 100 + 1e-9)
    return float(own[missed - 1]) if missed else None


def threshold_to_be_right(answers: Predictions, weights: Weights, percent: float) -> float | None:
    """The lowest top score from which that share of answers was right, if there is one."""
    order = np.argsort(-answers.confidence, kind="stable")
    scores, right = answers.confidence[order], np.cumsum((weights * answers.right)[order])
    ends_a_tie = np.append(scores[1:] < scores[:-1], True)
    enough = np.flatnonzero(ends_a_tie & (100 * right >= (percent - 1e-9) * np.cumsum(weights[order])))
    return float(scores[enough[-1]]) if len(enough) else None


def cost_of_finding(
    answers: Predictions, weights: Weights, sought: int, threshold: float
) -> dict[str, float]:
    """The share of the class that is found, and of all other images that is taken for it."""
    flagged = (answers.chance_of(sought) >= threshold) | (answers.predicted == sought)
    own = answers.labels == sought
    return {"found": _share(flagged, own, weights), "false_alarms": _share(flagged, ~own, weights)}


def cost_of_passing_on(answers: Predictions, weights: Weights, threshold: float) -> dict[str, float]:
    """The share of images that is answered, and of those answers that is right."""
    answered = answers.confidence >= threshold
    everything = np.ones_like(answered)
    return {
        "answered": _share(answered, everything, weights),
        "right": _share(answers.right, answered, weights),
    }


def _share(part: NDArray[np.bool_], whole: NDArray[np.bool_], weights: Weights) -> float:
    return round(float(100 * weights[part & whole].sum() / (weights[whole].sum() or 1)), 4)
