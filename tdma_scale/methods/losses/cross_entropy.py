"""Cross-entropy, with label smoothing."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tdma_scale import register


@register.loss("cross_entropy")
class CrossEntropy(nn.Module):
    def __init__(self, smoothing: float = 0.0) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, labels, reduction="none", label_smoothing=self.smoothing)

    def distribution(self, logits: Tensor, labels: Tensor) -> Tensor:
        """What the logits are held to. With this, the augmented loss is the fused one."""
        return smoothed_one_hot(logits, labels, self.smoothing)


def smoothed_one_hot(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    floor = smoothing / logits.shape[1]
    return logits.new_full(logits.shape, floor).scatter(1, labels[:, None], floor + 1 - smoothing)
