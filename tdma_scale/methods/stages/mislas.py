"""The second stage of MiSLAS (Zhong et al., 2021): diag(s) · (W + ΔW), between LWS and cRT.

The rest of the method is `mix: mixup` in the first stage, and here `loss: label_aware`, the class-balanced
sampler, and BatchNorm's statistics updating.
"""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from tdma_scale import register
from tdma_scale.methods.stages.kind import StageKind
from tdma_scale.model.heads import TrainedHead


@register.stage("mislas")
class ScaledAndShifted(StageKind):
    needs_trained_head = True

    def __init__(self, rate: float = 0.1) -> None:
        """Under SGD, ΔW learns at `rate` times the rate of the scales."""
        self.rate = rate

    def prepare(self, backbone: nn.Module, head: TrainedHead) -> None:
        head.bias.requires_grad_(False)
        head.scales = nn.Parameter(torch.ones(len(head.bias)))
        parametrize.register_parametrization(head, "weight", _Shifted(head.weight, self.rate**0.5))


class _Shifted(nn.Module):
    start: Tensor

    def __init__(self, start: Tensor, step: float) -> None:
        super().__init__()
        self.register_buffer("start", start.detach().clone())
        self.step = step

    def forward(self, shift: Tensor) -> Tensor:
        return self.start + self.step * shift

    def right_inverse(self, weight: Tensor) -> Tensor:
        return torch.zeros_like(weight)
