"""Balanced contrastive learning, BCL (Zhu et al., 2022), on one view of each image where the paper has three.

Each class has a prototype, made from its row of the head, so every class is in every batch. Each is also
averaged over its members before it repels, so a common class repels no harder than a rare one.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

from tdma_scale import register


@register.loss("balanced_contrastive")
class BalancedContrastive(nn.Module):
    """Use it with `logit_adjustment: 1`, which is the paper's logit compensation."""

    def __init__(
        self,
        feature_dim: int,
        fit: float = 2.0,
        contrast: float = 0.6,
        temperature: float = 0.1,
        hidden: int = 512,
        width: int = 128,
    ) -> None:
        super().__init__()
        self.of_features, self.of_weights = (
            nn.Sequential(nn.Linear(feature_dim, hidden), nn.ReLU(), nn.Linear(hidden, width))
            for _ in range(2)
        )
        self.fit, self.contrast, self.temperature = fit, contrast, temperature

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor, weight: Tensor) -> dict[str, Tensor]:
        rows = normalize(self.of_features(features))
        keys = torch.cat([rows, normalize(self.of_weights(weight))])
        owners = torch.cat([labels, torch.arange(len(weight), device=labels.device)])
        members = keys.new_zeros(len(weight)).index_add_(0, owners, keys.new_ones(len(keys)))
        itself = torch.eye(len(rows), len(keys), dtype=torch.bool, device=rows.device)
        alike = (labels[:, None] == owners) & ~itself
        similarities = rows @ keys.T / self.temperature
        averaged = similarities - (members[owners] - alike.to(members.dtype)).log()
        repulsion = averaged.masked_fill(itself, -torch.inf).logsumexp(1)
        attraction = (similarities * alike).sum(1) / alike.sum(1)
        return {
            "fit": self.fit * cross_entropy(logits, labels, reduction="none"),
            "contrast": self.contrast * (repulsion - attraction),
        }
