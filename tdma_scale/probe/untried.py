"""A probe's weights where fewer than two classes can be held out, so that none can be tried."""

import numpy as np
import torch
from torch import Tensor

from tdma_scale.probe.evidence import DISCRIMINANT, NO_IMAGE, RARITY, ZERO_SHOT, Evidence
from tdma_scale.probe.folds import FOLDS, Numbers
from tdma_scale.probe.gaussian import Spread, class_means

SHRINKAGE = 0.01
MODEST_LOGIT = 2.0  # nothing shows how sure the head may be
TEXT_SPREADS = (2.0, 1.0, 0.5, 0.25)  # of the zero-shot logits; the first that agrees with the labels
AGREEING = 0.9  # of the classes


def held_out_distance(features: Tensor, labels: Numbers, folds: Numbers, trusted: Numbers) -> float:
    """How far an image lies from its class's true mean, squared, as the discriminant measures it."""
    found = [torch.zeros(0)]
    for fold in range(FOLDS):
        taught, asked = trusted[folds[trusted] != fold], trusted[folds[trusted] == fold]
        if len(asked := asked[np.isin(labels[asked], labels[taught])]):
            means, counts = class_means(features, labels, taught, int(labels.max()) + 1)
            apart = features[asked] - means[labels[asked]]
            solved = Spread.of(features, labels, taught).solve(apart, SHRINKAGE)
            found.append((solved * apart).sum(1) / (1 + 1 / counts[labels[asked]]))
    return float(torch.cat(found).mean().nan_to_num())


def image_weights(images: Evidence, distance: float) -> Tensor:
    """A mean of one image is off by `distance`, so every image seems that much farther from it."""
    weights = DISCRIMINANT.clone()
    weights[RARITY] = distance
    return weights * (MODEST_LOGIT / images.directions[0].constants[0].abs().mean()).clamp_max(1)


def with_text(
    weights: Tensor, images: Evidence, text: Evidence, means: Tensor, seen: Tensor
) -> tuple[Tensor, Tensor]:
    """The weights of the images' terms and of the text's. `means` are of the classes that are `seen`."""
    plain, terms = images.terms(means) @ weights, text.terms(means)
    weights, told = weights.clone(), torch.zeros(terms.shape[2])
    for spread in TEXT_SPREADS:
        told[ZERO_SHOT] = spread / terms[..., 0].std().clamp_min(1e-6)
        logits = plain + terms @ told
        if (logits[:, seen].argmax(1) == torch.arange(len(means))).float().mean() >= AGREEING:
            break
    if not seen.all():  # a class with no image may not take the others' own images from them
        lead = logits[:, ~seen].amax(1) - logits[:, seen].diagonal()
        weights[NO_IMAGE] = -(lead.max() + MODEST_LOGIT).clamp_min(0)
    return weights, told
