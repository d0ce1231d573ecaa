"""A bank made from a frozen backbone's own features, for the same kernel as the text's Δ.

A class of five images shows little of how it varies, and its mean is a poor guess. So it borrows the
variation of the common classes and, where features and text share a space, is pulled towards its text.
"""

import torch
from torch import Tensor

from tdma_scale import register

MOST_ELEMENTS = 2**28  # 1 GiB
FEWEST_PAIRS, MOST_PAIRS = 4, 512


@register.augmentation("borrowed")
def borrowed_bank(
    features: Tensor,
    labels: Tensor,
    class_counts: Tensor,
    strength: float,
    text_directions: Tensor | None,
    text_pull: float,
    seed: int,
) -> Tensor:
    """[classes, variants, width]: strength · (a common image − its class's mean) + pull · (text − own mean).

    `features` may hold several views of an image.
    """
    counts, text, pull = class_counts, text_directions, text_pull
    classes, width = len(counts), features.shape[1]
    rows = torch.bincount(labels, minlength=classes)[:, None]
    means = features.new_zeros(classes, width).index_add_(0, labels, features) / rows.clamp_min(1)
    lenders = torch.where(counts[labels] >= counts[counts > 0].median())[0]
    pairs = min(MOST_PAIRS, max(FEWEST_PAIRS, MOST_ELEMENTS // (2 * classes * width)))
    chosen = lenders[
        torch.randint(len(lenders), (classes, pairs), generator=torch.Generator().manual_seed(seed))
    ]
    differences = features[chosen].sub_(means[labels[chosen]]).mul_(strength)
    # With both signs, what a class has borrowed sums to nothing and cannot give its label away.
    bank = torch.cat([differences, -differences], 1)
    if text is not None:
        centred = means - means[counts > 0].mean(0)
        bank += pull * (centred[counts > 0].norm(dim=1).mean() * text - centred)[:, None]
    return bank
