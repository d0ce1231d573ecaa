"""The trained head, blended with a linear discriminant of the same features.

A head trained on a handful of images fits their accidents. The discriminant knows a rare class only by its
mean, and takes the variation around it from all classes.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.methods.stages.kind import StageKind


@register.stage("discriminant")
class DiscriminantBlend(StageKind):
    needs_trained_head = True

    def __init__(
        self, share: float = 0.25, ridge: float = 0.01, rarity: float = 0.8, temperature: float = 1.3
    ) -> None:
        if not 0 <= share <= 1 or min(ridge, temperature) <= 0:
            raise UserError("discriminant needs a share from 0 to 1, and a ridge and a temperature above 0.")
        self.share, self.ridge, self.rarity, self.temperature = share, ridge, rarity, temperature

    def compute(
        self,
        head: nn.Linear,
        class_counts: Tensor,
        log_prior: Tensor,
        features: Iterable[tuple[Tensor, Tensor]],
    ) -> tuple[Tensor, Tensor, Tensor]:
        weight, bias, counts = (one.detach().double() for one in (head.weight, head.bias, class_counts))
        sums, products = torch.zeros_like(weight), weight.new_zeros(head.in_features, head.in_features)
        for rows, labels in features:
            sums.index_add_(0, labels, exact := rows.double())
            products += exact.T @ exact
        seen = counts > 0
        means = sums[seen] / counts[seen, None]
        within = (products - sums[seen].T @ means) / counts.sum()
        offsets = means - (centre := means.mean(0))
        total = within + offsets.T @ offsets / len(offsets)
        # With one image a class there is no variation within, so the ridge has a floor.
        ridge = self.ridge * within.diag().mean().maximum(0.01 * total.diag().mean()).clamp_min(1e-12)
        directions = torch.linalg.solve(within + ridge * torch.eye(len(within)), offsets.T).T
        directions /= (directions * offsets).sum(1, keepdim=True).sqrt().clamp_min(1e-12)
        # Both heads' logits get the same spread and level, so that a class without images keeps its place.
        directions *= _spread(weight[seen], total) / _spread(directions, total).clamp_min(1e-12)
        directions += weight[seen].mean(0) - directions.mean(0)
        level = (weight[seen] @ centre + bias[seen]).mean()
        # A mean of few images misses the class's own, which lowers its logit on new images.
        levels = level - self.rarity * (counts[seen].log() - counts[seen].log().mean())
        weight[seen] = weight[seen].lerp(directions, self.share)
        bias[seen] = bias[seen].lerp(levels - directions @ centre, self.share)
        scale = 1 / self.temperature
        return scale * weight, scale * bias, scale * (1 - self.share) * log_prior


def _spread(weight: Tensor, covariance: Tensor) -> Tensor:
    centred = weight - weight.mean(0)
    return (centred @ covariance * centred).sum().clamp_min(0).sqrt()
