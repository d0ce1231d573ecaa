"""LDAM with deferred re-weighting (Cao et al., 2019): rare classes get wide margins, then more weight."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from tdma_scale import register
from tdma_scale.methods.losses.class_balanced import inverse_effective_numbers
from tdma_scale.methods.losses.cross_entropy import smoothed_one_hot


@register.loss("ldam")
class Ldam(nn.Module):
    """`margin` is the rarest class's, in cosines. Re-weighting begins at the share `defer` of the stage."""

    margins: Tensor
    weights: Tensor
    ignores_feature_length = True

    def __init__(
        self,
        class_counts: Tensor,
        margin: float = 0.5,
        scale: float = 30.0,
        defer: float = 0.8,
        beta: float = 0.9999,
    ) -> None:
        super().__init__()
        rarest, weights = class_counts[class_counts > 0].min(), inverse_effective_numbers(class_counts, beta)
        self.register_buffer(
            "margins", margin * (rarest / class_counts.clamp_min(1)) ** 0.25, persistent=False
        )
        # The paper makes the weights average 1 in each batch. Over the dataset, no rank needs another's rows.
        self.register_buffer(
            "weights", weights * class_counts.sum() / (weights @ class_counts), persistent=False
        )
        self.scale, self.defer = scale, defer

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        features: Tensor,
        weight: Tensor,
        progress: Tensor,
        logit_offset: Tensor,
    ) -> Tensor:
        cosines = normalize(features) @ normalize(weight).T
        margins = self.margins * smoothed_one_hot(logits, labels, 0)
        losses = cross_entropy(self.scale * (cosines - margins) + logit_offset, labels, reduction="none")
        return losses * self.class_weights_at(progress)[labels]

    def class_weights_at(self, progress: Tensor) -> Tensor:
        return torch.where(progress >= self.defer, self.weights, 1)

    def final_head(self, weight: Tensor, bias: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Ranks by cosine. A feature of the mean length gets the logits that were trained."""
        length = float(features.norm(dim=1).mean().clamp_min(1e-12))
        return self.scale / length * normalize(weight), torch.zeros_like(bias)
