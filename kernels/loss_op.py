"""The cross-entropy of clean_logits + α · folded @ Δ through the Triton kernels, as custom ops.

`folded` is the head times the projection, [classes, text_dim]; `target` is a distribution, [batch, classes].
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdma_scale.kernels.draws import Sampling, empty_draws
from tdma_scale.kernels.op import product_dtype, projection_gradient, sum_draws

# Smaller chunks of logits would leave a GPU idle, and more of them would cost more launches than they save.
_MIN_CHUNK_BYTES = 16 * 2**20
_MAX_CHUNKS = 8

_NO_GRADIENTS = [None] * (1 + len(Sampling._fields))  # for the target and the sampling


def row_losses(clean_logits: Tensor, folded: Tensor, target: Tensor, sampling: Sampling) -> Tensor:
    """Each row's mean over its draws. One tensor of all draws' logits is kept for the backward pass."""
    losses: Tensor = fused_row_losses(*_aligned(clean_logits, folded, target), *sampling)[0]
    return losses


def mean_loss(clean_logits: Tensor, folded: Tensor, target: Tensor, sampling: Sampling) -> Tensor:
    """The mean of `row_losses`. Rows weigh alike, so gradients are made at once, a chunk at a time."""
    loss: Tensor = fused_mean_loss(*_aligned(clean_logits, folded, target), *sampling)[0]
    return loss


def _aligned(clean_logits: Tensor, folded: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add classes that can never be predicted: Triton vectorises only rows of a multiple of 16."""
    folded, target = folded.to(product_dtype(folded)), target.float()
    extra = -clean_logits.shape[1] % 16
    if extra == 0:
        return clean_logits, folded, target
    return (
        pad(clean_logits, (0, extra), value=-math.inf),
        pad(folded, (0, 0, 0, extra)),
        pad(target, (0, extra)),
    )


def _forward(
    clean_logits: Tensor, folded: Tensor, target: Tensor, sampling: Sampling
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every draw's loss, the gradient of its logits, its (label, variant) and its α."""
    from tdma_scale.kernels.gpu import augment as triton_augment
    from tdma_scale.kernels.gpu import cross_entropy as triton_cross_entropy

    logits, picks, alpha = triton_augment.augment(clean_logits, folded, sampling, folded.dtype)
    return triton_cross_entropy.cross_entropy_(logits, target), logits, picks, alpha


@torch.library.custom_op("tdma_scale::row_losses", mutates_args=())
def fused_row_losses(
    clean_logits: Tensor,
    folded: Tensor,
    target: Tensor,
    labels: Tensor,
    bank: Tensor,
    seed: Tensor,
    positions: Tensor,
    draws: int,
    strength: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    sampling = Sampling(labels, bank, seed, positions, draws, strength)
    losses, gradient, picks, alpha = _forward(clean_logits, folded, target, sampling)
    return losses.mean(1), gradient, picks, alpha


@fused_row_losses.register_fake
def _(clean_logits: Tensor, folded: Tensor, target: Tensor, *sampling: Any) -> tuple[Tensor, ...]:
    losses = clean_logits.new_empty(clean_logits.shape[0], dtype=torch.float32)
    return losses, *empty_draws(clean_logits, Sampling(*sampling).draws, folded.dtype)


def _save_draws(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, gradient, picks, alpha = output
    ctx.mark_non_differentiable(gradient, alpha)
    ctx.set_materialize_grads(False)  # or autograd would make zeros as large as all the logits
    ctx.save_for_backward(gradient, Sampling(*inputs[3:]).bank, picks, alpha)


def _row_backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    gradient, bank, picks, alpha = ctx.saved_tensors
    weights = upstream[:, None] / alpha.shape[1]
    to_logits = to_folded = None
    if ctx.needs_input_grad[0]:
        to_logits = sum_draws(gradient) * weights
    if ctx.needs_input_grad[1]:
        # The weights enter the product near 1, where float16 neither overflows nor loses them.
        scale = weights.abs().mean().clamp_min(1e-30)
        to_folded = projection_gradient(gradient, bank, picks, alpha * (weights / scale), gradient.dtype)
        to_folded = to_folded * scale
    return to_logits, to_folded, *_NO_GRADIENTS


fused_row_losses.register_autograd(_row_backward, setup_context=_save_draws)


@torch.library.custom_op("tdma_scale::mean_loss", mutates_args=())
def fused_mean_loss(
    clean_logits: Tensor,
    folded: Tensor,
    target: Tensor,
    labels: Tensor,
    bank: Tensor,
    seed: Tensor,
    positions: Tensor,
    draws: int,
    strength: float,
) -> tuple[Tensor, Tensor, Tensor]:
    from tdma_scale.kernels.gpu import augment as triton_augment

    batch, classes = clean_logits.shape
    losses = clean_logits.new_empty((batch, draws), dtype=torch.float32)
    to_logits = clean_logits.new_empty((batch, classes), dtype=torch.float32)
    to_folded = folded.new_zeros(folded.shape, dtype=torch.float32)
    chunk = max(1, _MIN_CHUNK_BYTES // (draws * classes * folded.itemsize), math.ceil(batch / _MAX_CHUNKS))
    for start in range(0, batch, chunk):
        rows = slice(start, start + chunk)
        sampling = Sampling(labels[rows], bank, seed, positions[rows], draws, strength)
        losses[rows], gradient, picks, alpha = _forward(clean_logits[rows], folded, target[rows], sampling)
        to_logits[rows] = triton_augment.sum_draws(gradient)
        to_folded += triton_augment.projection_gradient(gradient, bank, picks, alpha, folded.dtype)
        del gradient  # before the next chunk's logits are made
    return losses.mean(), to_logits.div_(batch * draws), to_folded.div_(max(batch * draws, 1))


@fused_mean_loss.register_fake
def _(clean_logits: Tensor, folded: Tensor, *_: Any) -> tuple[Tensor, ...]:
    shapes = (), clean_logits.shape, folded.shape
    return tuple(clean_logits.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*output[1:])


def _mean_backward(ctx: Any, upstream: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    to_logits, to_folded = ctx.saved_tensors
    return to_logits * upstream, to_folded * upstream, *_NO_GRADIENTS


fused_mean_loss.register_autograd(_mean_backward, setup_context=_save_gradients)
