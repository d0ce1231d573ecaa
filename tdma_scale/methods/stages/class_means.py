"""The nearest class mean: classes are ranked by cosine, after the mean of all features is taken away."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from tdma_scale import register
from tdma_scale.methods.stages.kind import StageKind

SHARPNESS = 16.0  # logits per unit of cosine, for an average feature; it leaves the ranking alone


@register.stage("class_means")
class NearestClassMean(StageKind):
    def compute(
        self, head: nn.Linear, class_counts: Tensor, features: Iterable[tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        sums, counts = torch.zeros(head.weight.shape, dtype=torch.float64), class_counts.double()
        squared_norms = sums.new_zeros(())
        for rows, labels in features:
            sums.index_add_(0, labels, rows.double())
            squared_norms += rows.double().square().sum()
        centre = sums.sum(0) / counts.sum()
        spread = (squared_norms / counts.sum() - centre.square().sum()).clamp_min(1e-12).sqrt()
        directions = nn.functional.normalize(sums / counts.clamp_min(1)[:, None] - centre, dim=1)
        weight = SHARPNESS / spread * directions * (counts > 0)[:, None]
        return weight, (-weight @ centre).where(counts > 0, -1e4)
