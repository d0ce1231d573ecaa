"""The loss of TextManiA's code: the softmax's binary cross-entropy, averaged over classes."""

import torch
from torch import Tensor, nn

from tdma_scale import register
from tdma_scale.methods.losses.cross_entropy import smoothed_one_hot


@register.loss("softmax_bce")
class SoftmaxBinaryCrossEntropy(nn.Module):
    def __init__(self, smoothing: float = 0.0) -> None:
        super().__init__()
        self.smoothing = smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        wanted, log_p = smoothed_one_hot(logits, labels, self.smoothing), logits.log_softmax(-1)
        return -(wanted * log_p.where(wanted > 0, 0) + (1 - wanted) * _log_complement(log_p)).mean(-1)


def _log_complement(log_p: Tensor) -> Tensor:
    """log(1 − p). Only the top class's p can round to 1, and its complement is the sum of the others."""
    top = log_p.argmax(-1, keepdim=True)
    others = log_p.scatter(-1, top, torch.finfo(log_p.dtype).min)
    return torch.log1p(-others.exp()).scatter(-1, top, others.logsumexp(-1, keepdim=True))
