"""Cross-entropy that overwrites the logits with their gradient, so that one tensor of their size exists."""

# Triton reads annotations as types of its own language, so kernels cannot carry Python's.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 2048


@triton.jit
def _cross_entropy_kernel(
    logits, target, losses, total,
    DRAWS: tl.constexpr, CLASSES: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = index < total
    logit_rows = logits + index[:, None] * CLASSES
    target_rows = target + (index // DRAWS)[:, None] * CLASSES

    # The running maximum starts finite, so that a tile of classes masked with -inf gives no NaN.
    top = tl.full((TILE_ROWS,), -1e38, tl.float32)
    mass = tl.zeros((TILE_ROWS,), tl.float32)
    wanted = tl.zeros((TILE_ROWS,), tl.float32)
    for start in range(0, CLASSES, TILE_COLUMNS):
        column = (start + tl.arange(0, TILE_COLUMNS))[None, :]
        inside = live[:, None] & (column < CLASSES)
        logit = tl.load(logit_rows + column, mask=inside, other=0.0).to(tl.float32)
        logit = tl.where(column < CLASSES, logit, float("-inf"))
        share = tl.load(target_rows + column, mask=inside, other=0.0)
        new_top = tl.maximum(top, tl.max(logit, 1))
        mass = mass * tl.exp(top - new_top) + tl.sum(tl.exp(logit - new_top[:, None]), 1)
        top = new_top
        wanted += tl.sum(share * tl.where(share > 0, logit, 0.0), 1)
    tl.store(losses + index, top - wanted + tl.log(mass), mask=live)

    for start in range(0, CLASSES, TILE_COLUMNS):
        column = (start + tl.arange(0, TILE_COLUMNS))[None, :]
        inside = live[:, None] & (column < CLASSES)
        logit = tl.load(logit_rows + column, mask=inside, other=0.0).to(tl.float32)
        logit = tl.where(column < CLASSES, logit, float("-inf"))
        share = tl.load(target_rows + column, mask=inside, other=0.0)
        gradient = tl.exp(logit - top[:, None]) * (1.0 / mass)[:, None] - share
        tl.store(logit_rows + column, gradient.to(logits.dtype.element_ty), mask=inside)


def cross_entropy_(logits: Tensor, target: Tensor) -> Tensor:
    """Float32 losses [batch, draws] of contiguous `logits`, which become softmax − target."""
    batch, draws, classes = logits.shape
    losses = logits.new_empty((batch, draws), dtype=torch.float32)
    columns = min(triton.next_power_of_2(classes), _TILE)
    rows = _TILE // columns
    with torch.cuda.device_of(logits):
        _cross_entropy_kernel[(triton.cdiv(batch * draws, rows),)](
            logits, target.contiguous(), losses, batch * draws,
            DRAWS=draws, CLASSES=classes, TILE_ROWS=rows, TILE_COLUMNS=columns, enable_fp_fusion=True,
        )  # fmt: skip
    return losses
