"""The held-out problems on which a probe's settings are tried."""

from dataclasses import dataclass

import numpy as np
import torch

from tdma_scale.probe.folds import FOLDS, Numbers, at_most, even_sample
from tdma_scale.probe.weighing import Questions

THINNED_SHARE = 1 / 3  # of the classes
THINNED_TO = (0, 1, 1, 2, 4)
THINNED_CLASSES = 50  # wanted in each fold, for which a set of few classes is thinned more often
MOST_THINNINGS = 8
MOST_PAIRS = 4_000_000  # of an image and a class, in all trials


@dataclass(frozen=True)
class Trial:
    fold: int
    taught: Numbers  # the rows that give the classes' means
    asked: Numbers
    answers: Numbers  # the classes that `asked` was drawn from
    share: float
    thinned: bool


def plan_trials(
    labels: Numbers, folds: Numbers, trusted: Numbers, random: np.random.Generator
) -> list[Trial]:
    """Each fold as it is, and again with some classes cut to a few images or none.

    A really rare class cannot be held out often enough to show how far its text should be trusted.
    """
    classes, trials = int(labels.max()) + 1, []
    thinnings = int(np.clip(THINNED_CLASSES / THINNED_SHARE / classes, 2, MOST_THINNINGS))
    for fold in range(FOLDS):
        taught, asked = trusted[folds[trusted] != fold], trusted[folds[trusted] == fold]
        asked = asked[np.isin(labels[asked], labels[taught])]
        if len(answers := np.unique(labels[asked])) < 2:
            continue
        size = max(2, MOST_PAIRS // (classes * FOLDS * (1 + thinnings)))
        for turn in range(1 + thinnings):
            sample = random.permutation(even_sample(asked, labels, size, random))[:size]
            cut = random.random(classes) < (THINNED_SHARE if turn else 0)
            most = np.where(cut, random.choice(THINNED_TO, classes), len(labels))
            share = 1 / thinnings if turn else 1
            trials.append(
                Trial(fold, at_most(taught, labels, most, random), sample, answers, share, turn > 0)
            )
    return trials


def questions_of(trials: list[Trial], labels: Numbers, classes: int) -> Questions:
    """A class that cannot be asked about in a trial is no answer there, or rarity itself would seem wrong."""
    allowed, shares = [], []
    for trial in trials:
        counts = np.bincount(labels[trial.asked], minlength=classes)
        allowed.append(
            np.broadcast_to(np.isin(np.arange(classes), trial.answers), (len(trial.asked), classes))
        )
        shares.append(trial.share / counts[labels[trial.asked]])
    asked, weights = np.concatenate([trial.asked for trial in trials]), np.concatenate(shares)
    return Questions(
        torch.from_numpy(labels[asked]),
        torch.from_numpy(np.concatenate(allowed)),
        torch.from_numpy(weights / weights.sum()).float(),
        len(np.unique(asked)),
    )
