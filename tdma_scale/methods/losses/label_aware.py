"""Label-aware smoothing, the loss of MiSLAS (Zhong et al., 2021): commoner classes are smoothed more."""

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tdma_scale import register
from tdma_scale.errors import UserError


@register.loss("label_aware")
class LabelAwareSmoothing(nn.Module):
    """`head` and `tail` are the smoothing of the commonest class and of the rarest."""

    smoothings: Tensor

    def __init__(self, class_counts: Tensor, head: float = 0.4, tail: float = 0.1, form: str = "concave"):
        super().__init__()
        rarest = class_counts[class_counts > 0].min()
        place = ((class_counts - rarest) / (class_counts.max() - rarest).clamp_min(1)).clamp_min(0)
        angle = place * torch.pi / 2
        forms = {"concave": angle.sin(), "linear": place, "convex": 1 - angle.cos()}
        if form not in forms:
            raise UserError(f"The form of label_aware is one of {', '.join(forms)}, not {form!r}.")
        self.register_buffer("smoothings", tail + (head - tail) * forms[form], persistent=False)

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        return cross_entropy(logits, self.distribution(logits, labels), reduction="none")

    def distribution(self, logits: Tensor, labels: Tensor) -> Tensor:
        smoothing = self.smoothings[labels, None].to(logits.dtype)
        others = smoothing / max(logits.shape[1] - 1, 1)
        return others.expand_as(logits).scatter(1, labels[:, None], 1 - smoothing)
