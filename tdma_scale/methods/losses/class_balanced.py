"""The class-balanced loss (Cui et al., 2019): a class counts inversely to its effective number of images."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.methods.losses.cross_entropy import smoothed_one_hot
from tdma_scale.methods.losses.focal import focused


@register.loss("class_balanced")
class ClassBalanced(nn.Module):
    """The paper's forms: the default, `sigmoid`, and its focal loss, which is `sigmoid` with `gamma`."""

    weights: Tensor

    def __init__(
        self, class_counts: Tensor, beta: float = 0.9999, gamma: float = 0.0, sigmoid: bool = False
    ) -> None:
        super().__init__()
        weights = inverse_effective_numbers(class_counts, beta)
        self.register_buffer("weights", weights / weights[class_counts > 0].mean(), persistent=False)
        self.gamma, self.sigmoid = gamma, sigmoid

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if not self.sigmoid:
            return self.weights[labels] * focused(cross_entropy(logits, labels, reduction="none"), self.gamma)
        # The paper starts the bias here, so that each class begins at a probability of 1 / classes.
        shifted = logits - math.log(max(logits.shape[1] - 1, 1))
        each = binary_cross_entropy_with_logits(
            shifted, smoothed_one_hot(logits, labels, 0), reduction="none"
        )
        return self.weights[labels] * focused(each, self.gamma).sum(1)

    def class_weights_at(self, progress: Tensor) -> Tensor:
        return self.weights


def inverse_effective_numbers(class_counts: Tensor, beta: float) -> Tensor:
    if not 0 <= beta < 1:
        raise UserError(f"A loss's beta must be at least 0 and below 1, not {beta}.")
    return ((1 - beta) / (1 - torch.pow(beta, class_counts.double().clamp_min(1)))).float()
