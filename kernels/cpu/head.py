"""A linear head and its cross-entropy as one operation on a CPU.

The logits are kept as [classes, rows]. Each thread then works on the same classes in both products, the
softmax and the optimizer, and nothing large is transposed or passed between cores.
"""

import math
from typing import Any

import torch
from torch import Tensor

from tdma_scale.kernels.cpu.linear import one_dnn_linear

_LOG2_E = math.log2(math.e)


def losses_and_hits(features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy, and whether its label has the highest logit."""
    both: tuple[Tensor, Tensor] = _HeadCrossEntropy.apply(features, weight, bias, labels[None])
    return both


class _HeadCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, own: Tensor
    ) -> tuple[Tensor, Tensor]:
        logits = one_dnn_linear(weight, features, None).add_(bias[:, None])
        margins = logits.sub_(logits.amax(0)).gather(0, own)[0]
        shares = logits.mul_(_LOG2_E).exp2_()  # `exp` goes through MKL, which is slower on AMD
        totals = shares.sum(0)
        # This leaves the logits' gradient, times `totals`.
        ctx.save_for_backward(shares.scatter_add_(0, own, -totals[None]), totals, features, weight)
        return totals.log() - margins, margins == 0

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: None) -> tuple[Tensor | None, ...]:
        (gradient, totals, features, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        scale = (upstream / totals)[:, None]
        return (
            one_dnn_linear(gradient.T, weight.T, None).mul_(scale) if needed[0] else None,
            one_dnn_linear(gradient, (features * scale).T, None) if needed[1] else None,
            gradient @ scale[:, 0] if needed[2] else None,
            None,
        )
