"""Cross-entropy for each of several experts alone, as in RIDE (Wang et al., 2021).

One loss on their mean would let them lean on each other. Held apart, they make different mistakes.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from tdma_scale import register


@register.loss("experts")
class Experts(nn.Module):
    """Each expert has an equal run of the features and of the head's columns. They share the bias."""

    def __init__(self, backbone_experts: int, smoothing: float = 0.0) -> None:
        super().__init__()
        self.experts, self.smoothing = backbone_experts, smoothing

    def forward(self, logits: Tensor, labels: Tensor, features: Tensor, weight: Tensor) -> Tensor:
        runs = zip(features.chunk(self.experts, 1), weight.chunk(self.experts, 1), strict=True)
        votes = self.experts * torch.stack([linear(*run) for run in runs], 2)
        own = logits[:, :, None] + votes - votes.mean(2, keepdim=True)
        targets = labels[:, None].expand(-1, self.experts)
        return cross_entropy(own, targets, reduction="none", label_smoothing=self.smoothing).sum(1)
