"""Logit adjustment afterwards (Menon et al., 2021): the class prior is taken out of the bias."""

from torch import Tensor, nn

from tdma_scale import register
from tdma_scale.methods.stages.kind import StageKind


@register.stage("prior")
class PriorRemoval(StageKind):
    needs_trained_head = True

    def __init__(self, tau: float) -> None:
        self.tau = tau

    def compute(self, head: nn.Linear, log_prior: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The third value is the prior that the head still holds, so that none is taken out twice."""
        return head.weight, head.bias - self.tau * log_prior, (1 - self.tau) * log_prior
