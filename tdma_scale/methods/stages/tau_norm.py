"""τ-normalisation (Kang et al., 2020): w / ‖w‖^τ for each class, without the bias."""

import torch
from torch import Tensor, nn

from tdma_scale import register
from tdma_scale.methods.stages.kind import StageKind


@register.stage("tau_norm")
class TauNormalisation(StageKind):
    needs_trained_head = True

    def __init__(self, tau: float) -> None:
        self.tau = tau

    def compute(self, head: nn.Linear) -> tuple[Tensor, Tensor]:
        norms = head.weight.norm(dim=1, keepdim=True).clamp_min(1e-12)
        # One factor for all classes keeps the logits' scale, which probabilities and priors depend on.
        return head.weight * (norms.mean() / norms) ** self.tau, torch.zeros_like(head.bias)
