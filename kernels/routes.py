"""The loss on clean_logits + α · weight · projection · Δ, by the fastest route that the tensors allow."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from tdma_scale.kernels import loss_op, op
from tdma_scale.kernels.cpu import loss as cpu_loss
from tdma_scale.kernels.draws import Sampling

Loss = Callable[[Tensor], Tensor]  # from logits [rows, draws, classes] to losses [rows, draws]


def augmented_losses(
    clean_logits: Tensor,
    weight: Tensor,
    projection: Tensor | None,
    sampling: Sampling,
    backend: op.Backend,
    loss: Tensor | Loss,
    averaged: bool = False,
) -> Tensor:
    """Each row's mean loss over its draws. A caller that has them `averaged` anyway may get their mean.

    A tensor as `loss` is a distribution, [rows, classes], and stands for the cross-entropy against it.
    """
    triton = op.uses_triton(backend, clean_logits, sampling.bank)
    projection = None if projection is None else projection.to(weight.dtype)
    # Finding the distinct draws would stall a GPU, and break a compiled graph.
    if clean_logits.is_cpu and not triton and not torch.compiler.is_compiling():
        deltas, index, alpha = cpu_loss.distinct_deltas(sampling)
        weight, projection = _folded_if_cheaper(len(deltas), weight, projection)
        deltas = deltas.to(weight.dtype)
        shifts = linear(deltas if projection is None else linear(deltas, projection), weight)
        if isinstance(loss, Tensor):
            return cpu_loss.row_losses(clean_logits, shifts, index, alpha, loss)
        return loss(clean_logits[:, None].addcmul(alpha[..., None], embedding(index, shifts))).mean(1)
    rows = clean_logits.shape[0]
    weight, projection = _folded_if_cheaper(rows * sampling.draws, weight, projection)
    if projection is not None:
        origin = weight.new_zeros((), dtype=op.product_dtype(weight)).expand(rows, weight.shape[1])
        logits = clean_logits[:, None] + linear(op.augment(origin, projection, sampling, backend), weight)
    elif triton and isinstance(loss, Tensor):
        return (loss_op.mean_loss if averaged else loss_op.row_losses)(clean_logits, weight, loss, sampling)
    else:
        logits = op.augment(clean_logits, weight, sampling, backend)
    if not isinstance(loss, Tensor):
        return loss(logits).mean(1)
    mean_log_p = logits.log_softmax(-1, dtype=loss.dtype).mean(1)
    return -(loss * mean_log_p.where(loss > 0, 0)).sum(1)  # a class may be masked with -inf


def _folded_if_cheaper(rows: int, weight: Tensor, projection: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """(W P, None) if (W P) Δ takes fewer multiplications than W (P Δ) for `rows` of Δ, and else (W, P)."""
    if projection is None:
        return weight, None
    classes, (width, text_dim) = weight.shape[0], projection.shape
    # With the backward pass, a product with Δ is made twice, and any other three times.
    folded = 3 * classes * width * text_dim + 2 * rows * text_dim * classes
    apart = 2 * rows * text_dim * width + 3 * rows * width * classes
    return (weight @ projection, None) if folded < apart else (weight, projection)
