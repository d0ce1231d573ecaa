"""The focal loss (Lin et al., 2017) on a softmax: −(1 − p)^γ log p, so that easy images count for little."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tdma_scale import register


@register.loss("focal")
class Focal(nn.Module):
    def __init__(self, gamma: float = 2.0) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return focused(cross_entropy(logits, labels, reduction="none"), self.gamma)


def focused(losses: Tensor, gamma: float) -> Tensor:
    """From −log p. The floor keeps the gradient finite where p rounds to 1 and γ is below 1."""
    return (-losses).expm1().neg().clamp_min(1e-12) ** gamma * losses
