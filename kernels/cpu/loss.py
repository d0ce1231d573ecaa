"""The augmented cross-entropy on a CPU: each distinct Δ is multiplied once, and softmax stays in cache."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tdma_scale.kernels.draws import Sampling

_CHUNK_ELEMENTS = 2**17  # of logits: 512 KB


def distinct_deltas(sampling: Sampling) -> tuple[Tensor, Tensor, Tensor]:
    """The rows of the bank that the batch draws, each once; then each draw's index into them, and its α."""
    variants, alpha = sampling.draw()
    bank = sampling.bank
    # Rows are told apart by where they are stored, so a bank expanded over classes has only one class's.
    step = math.gcd(bank.stride(0), bank.stride(1)) or 1
    per_class, per_variant = bank.stride(0) // step, bank.stride(1) // step
    stored = (bank.shape[0] - 1) * per_class + (bank.shape[1] - 1) * per_variant + 1
    rows = bank.as_strided((stored, bank.shape[2]), (step, bank.stride(2)))
    distinct, index = (sampling.labels[:, None] * per_class + variants * per_variant).unique(
        return_inverse=True
    )
    return rows.index_select(0, distinct), index, alpha


def row_losses(clean_logits: Tensor, shifts: Tensor, index: Tensor, alpha: Tensor, target: Tensor) -> Tensor:
    """Each row's mean cross-entropy of clean_logits + α · shifts[index] against the distribution `target`."""
    dtype = target.dtype
    losses: Tensor = _RowLosses.apply(
        clean_logits.to(dtype), shifts.to(dtype), index, alpha.to(dtype), target
    )
    return losses


class _RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, clean_logits: Tensor, shifts: Tensor, index: Tensor, alpha: Tensor, target: Tensor
    ) -> Tensor:
        (batch, draws), classes = index.shape, clean_logits.shape[1]
        gradient = clean_logits.new_empty((batch, draws, classes))
        summed_gradient, summed_log_p = clean_logits.new_empty((2, batch, classes))
        chunk = max(1, _CHUNK_ELEMENTS // (draws * classes))
        for start in range(0, batch, chunk):
            rows = slice(start, start + chunk)
            logits = functional.embedding(index[rows], shifts)
            torch.addcmul(clean_logits[rows, None], alpha[rows, :, None], logits, out=logits)
            log_p = torch.log_softmax(logits, -1, out=gradient[rows])
            torch.sum(log_p, 1, out=summed_log_p[rows])
            torch.sum(log_p.exp_().sub_(target[rows, None]), 1, out=summed_gradient[rows])
        ctx.save_for_backward(gradient, summed_gradient, index, alpha)
        ctx.distinct = len(shifts)
        return torch.where(target > 0, target * summed_log_p, 0).sum(1) / -draws

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient, summed_gradient, index, alpha = ctx.saved_tensors
        weights = upstream[:, None] / index.shape[1]
        to_shifts = None
        if ctx.needs_input_grad[1]:
            # A weighted sum over the draws of each shift, in one pass and in a fixed order.
            ordered, order = index.flatten().sort(stable=True)
            to_shifts = functional.embedding_bag(
                order,
                gradient.flatten(0, 1),
                torch.searchsorted(ordered, torch.arange(ctx.distinct)),
                mode="sum",
                per_sample_weights=(alpha * weights).flatten()[order],
            )
        return summed_gradient * weights, to_shifts, None, None, None
