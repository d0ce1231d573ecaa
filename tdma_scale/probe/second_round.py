"""Cross-validation that wrong labels mislead less."""

import numpy as np

from tdma_scale.probe.fitting import Examples, fit_probe
from tdma_scale.results.predictions import Predictions

SUSPICIOUS_ODDS = 3.0


def audited_answers(examples: Examples) -> Predictions:
    """A second round, which learns nothing from the images that the first one doubted.

    Mistakes can be half of what a rare class holds, and would vouch for each other.
    """
    first, labels = fit_probe(examples, seed=0).answers, examples.labels
    counts = np.bincount(labels, minlength=examples.classes)
    assert first.chances is not None
    rivals = np.where(
        first.candidates != labels[:, None], first.chances * np.sqrt(counts)[first.candidates], 0
    )
    doubted = rivals.max(1) > SUSPICIOUS_ODDS * first.chance_of(first.labels) * np.sqrt(counts)[labels]
    # A class must keep enough images to be known by.
    doubted &= (counts - np.bincount(labels[doubted], minlength=len(counts)))[labels] >= 3
    return fit_probe(examples, seed=1, trusted=np.flatnonzero(~doubted)).answers
