"""What a batch should be classified as, and the losses that measure it."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from tdma_scale.errors import UserError

LossKind = Literal["cross_entropy", "softmax_bce"]


class Target(NamedTuple):
    """share · onehot(labels) + (1 − share) · onehot(partners). `labels` is the heavier of the two."""

    labels: Tensor
    partners: Tensor | None = None
    share: Tensor | None = None


@dataclass(frozen=True)
class Criterion:
    """Cross-entropy, or the authors' loss: the softmax's binary cross-entropy, averaged over classes."""

    kind: LossKind = "cross_entropy"
    smoothing: float = 0.0  # the part of the target that is spread evenly over all classes

    def __post_init__(self) -> None:
        if self.kind not in get_args(LossKind):
            raise UserError(f"There is no loss {self.kind!r}. Use {' or '.join(get_args(LossKind))}.")
        if not 0 <= self.smoothing < 1:
            raise UserError(f"Label smoothing must be at least 0 and below 1, not {self.smoothing}.")

    def __call__(self, logits: Tensor, target: Target) -> Tensor:
        """Float32 losses: [batch] for logits [batch, classes], [batch, draws] for [batch, draws, classes]."""
        if self.kind == "cross_entropy" and target.partners is None and logits.ndim == 2:
            wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
            # PyTorch would quietly pass over a label of -100.
            options: Any = {"reduction": "none", "label_smoothing": self.smoothing, "ignore_index": -(2**62)}
            return cross_entropy(wide, target.labels.long(), **options)
        wanted = self.distribution(target, logits)
        log_p = logits.log_softmax(-1, dtype=wanted.dtype)
        if logits.ndim == 3:
            wanted = wanted[:, None]
        if self.kind == "cross_entropy":
            return -(wanted * log_p.where(wanted > 0, 0)).sum(-1)  # a class may be masked with -inf
        return -(wanted * log_p.where(wanted > 0, 0) + (1 - wanted) * _log_complement(log_p)).mean(-1)

    def distribution(self, target: Target, logits: Tensor) -> Tensor:
        """The smoothed target as [batch, classes], in float32 unless the logits are wider."""
        classes, dtype = logits.shape[-1], torch.promote_types(logits.dtype, torch.float32)
        floor = logits.new_full((logits.shape[0], classes), self.smoothing / classes, dtype=dtype)
        peak = self.smoothing / classes + 1 - self.smoothing
        wanted = floor.scatter(1, target.labels.long()[:, None], peak)
        if target.partners is None or target.share is None:
            return wanted
        return floor.scatter(1, target.partners.long()[:, None], peak).lerp(
            wanted, target.share[:, None].to(dtype)
        )


def _log_complement(log_p: Tensor) -> Tensor:
    """log(1 − p). Only the top class's p can round to 1, and its complement is the sum of the others."""
    top = log_p.argmax(-1, keepdim=True)
    others = log_p.scatter(-1, top, torch.finfo(log_p.dtype).min)
    return torch.log1p(-others.exp()).scatter(-1, top, others.logsumexp(-1, keepdim=True))
