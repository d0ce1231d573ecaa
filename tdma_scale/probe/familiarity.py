"""Fits what `predict` needs to tell strangers from known images."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from tdma_scale.model.novelty import Known
from tdma_scale.probe.folds import FOLDS, Numbers, deal_folds, even_sample
from tdma_scale.probe.gaussian import Spread, class_means

IMAGES, IMAGES_A_CLASS = 2048, 4  # the sample that is enough: whichever is more
RANK, SHRINKAGE = 128, 0.01
COSINE_WEIGHT = 2.0  # against the distance's 1, each in its own standard deviations
DOUBT = 10  # a class's own mean strangeness counts for half at so many images
QUANTILES = 1000
ROWS = 256


def familiar_sample(labels: Numbers) -> Numbers:
    size = max(IMAGES, IMAGES_A_CLASS * len(np.unique(labels)))
    return np.sort(even_sample(np.arange(len(labels)), labels, size, np.random.default_rng(0)))


@torch.no_grad()
def fit_known(features: Tensor, labels: Numbers, groups: Numbers) -> Known:
    """Images are measured against classes that were fitted without them, as a new image will be."""
    labels, rows = np.unique(labels, return_inverse=True)[1], np.arange(len(labels))
    counts, folds = np.bincount(labels), deal_folds(labels, groups, np.random.default_rng(0))
    known = _known(features, labels, rows)
    # With one group to a class nothing can be held out, and images are measured against themselves.
    trials = [
        (_known(features, labels, taught), asked, np.isin(np.arange(len(counts)), labels[taught]))
        for fold in range(FOLDS)
        for taught in [rows[folds != fold]]
        if len(asked := rows[(folds == fold) & np.isin(labels, labels[taught])])
    ] or [(known, rows, counts > 0)]
    blocks = [
        (one, part, seen)
        for one, asked, seen in trials
        for part in np.array_split(asked, 1 + len(asked) // ROWS)
    ]
    own = np.concatenate(
        [one.measures(features[part].numpy())[np.arange(len(part)), labels[part]] for one, part, _ in blocks]
    )
    weights = np.array([1, -COSINE_WEIGHT]) / np.maximum(own.std(0), 0.01)
    offsets = -_class_levels(own @ weights, labels[np.concatenate([part for _, part, _ in blocks])], counts)
    strangeness = np.concatenate(
        [
            (one.measures(features[part].numpy()) @ weights + offsets)[:, seen].min(1)
            for one, part, seen in blocks
        ]
    )
    reference = np.quantile(strangeness, (np.arange(QUANTILES) + 0.5) / QUANTILES)
    fitted = {"weights": weights, "offsets": offsets, "reference": reference}
    return replace(known, **{name: values.astype(np.float32) for name, values in fitted.items()})


def _known(features: Tensor, labels: Numbers, rows: Numbers) -> Known:
    spread, blank = Spread.of(features, labels, rows, RANK), np.zeros(0, np.float32)
    ridge = SHRINKAGE * spread.total
    axes = spread.axes * (1 - (ridge / (spread.variances + ridge)).sqrt()).sqrt()
    known = Known(spread.centre.numpy(), axes.numpy(), blank, blank, blank, blank)
    means = class_means(features, labels, rows, int(labels.max()) + 1)[0]
    return replace(known, means=known.evened(means.numpy()).astype(np.float32))


def _class_levels(strangeness: np.ndarray, labels: Numbers, counts: Numbers) -> np.ndarray:
    """Each class's mean, or where it has few images, what its rarity suggests."""
    measured = np.bincount(labels, minlength=len(counts))
    means = np.bincount(labels, strangeness, len(counts)) / measured.clip(min=1)
    trust, rarity = measured / (measured + DOUBT), 1 / (1 + counts)
    apart = rarity - np.average(rarity, weights=trust)
    slope = max(0, (trust * apart) @ means / ((trust * apart) @ apart + 1e-3))
    return np.asarray(trust * means + (1 - trust) * (np.average(means, weights=trust) + slope * apart))
