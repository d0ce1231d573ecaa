"""The fused augmentation in Triton: one kernel forward, and a backward without atomics."""

# Triton reads annotations as types of its own language, so kernels cannot carry Python's.
# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tdma_scale.kernels.draws import MIN_ALPHA, Sampling, empty_draws

_MIN_ALPHA = tl.constexpr(MIN_ALPHA)
_UNIT = tl.constexpr(2**-24)
_ANGLE_UNIT = tl.constexpr(2 * math.pi * 2**-24)

# About two programs for each multiprocessor of an H100. Not read from the device, so that the order of
# every sum depends on shapes alone.
_PROGRAMS = 256


@triton.jit
def _draw(seed, position, number, variants):
    """Mirrors `draws.draw`."""
    low, high = position.to(tl.uint32), (position >> 32).to(tl.uint32)
    number = number.to(tl.uint32)
    first, second, third, _ = tl.philox(seed, low, high, number, tl.zeros_like(number))
    radius = tl.sqrt(-2.0 * tl.log(((second >> 8).to(tl.float32) + 1.0) * _UNIT))
    normal = radius * tl.cos((third >> 8).to(tl.float32) * _ANGLE_UNIT)
    return (first.to(tl.int64) * variants) >> 32, tl.maximum(normal, _MIN_ALPHA)


@triton.jit
def _augment_kernel(
    features, projection, labels, bank, seed, positions, out, picks, alphas,
    total, classes, variants, strength,
    row_stride, column_stride, projection_stride, projection_text_stride,
    class_stride, variant_stride, text_stride,
    DRAWS: tl.constexpr, WIDTH: tl.constexpr, TEXT: tl.constexpr, DOT: tl.constexpr, PRECISION: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    # Indices are int64 throughout: a bank or an output can pass 2^31 elements.
    index = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    live = index < total
    row = index // DRAWS
    label = tl.load(labels + row, mask=live, other=0)
    position = tl.load(positions + row, mask=live, other=0)
    variant, alpha = _draw(tl.load(seed), position, index % DRAWS, variants)
    # The caller's check of the labels stops the run. Until it does, a bad label reads nothing of its own.
    known = (label >= 0) & (label < classes)
    label = tl.where(known, label, 0)
    alpha = tl.where(known, alpha * strength, float("nan")).to(tl.float32)
    if tl.program_id(1) == 0:
        tl.store(picks + 2 * index, label.to(tl.int32), mask=live)
        tl.store(picks + 2 * index + 1, variant.to(tl.int32), mask=live)
        tl.store(alphas + index, alpha, mask=live)
    deltas = bank + label * class_stride + variant * variant_stride

    # One program takes several tiles of columns, since Philox costs about as much as one of them.
    for start in range(tl.program_id(1) * TILE_COLUMNS, WIDTH, tl.num_programs(1) * TILE_COLUMNS):
        column = (start + tl.arange(0, TILE_COLUMNS)).to(tl.int64)
        inside = live[:, None] & (column < WIDTH)[None, :]
        if projection is None:
            shift = tl.load(deltas[:, None] + column[None, :] * text_stride, mask=inside).to(tl.float32)
        else:
            shift = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
            for depth in range(0, TEXT, TILE_DEPTH):
                text = (depth + tl.arange(0, TILE_DEPTH)).to(tl.int64)
                delta = tl.load(
                    deltas[:, None] + text[None, :] * text_stride, mask=(text < TEXT)[None, :], other=0.0
                )
                weights = tl.load(
                    projection + text[:, None] * projection_text_stride + column[None, :] * projection_stride,
                    mask=(text < TEXT)[:, None] & (column < WIDTH)[None, :],
                    other=0.0,
                )
                delta, weights = delta.to(tl.float32).to(DOT), weights.to(DOT)
                shift = tl.dot(delta, weights, shift, input_precision=PRECISION)
        clean = tl.load(features + row[:, None] * row_stride + column[None, :] * column_stride, mask=inside)
        result = clean.to(tl.float32) + alpha[:, None] * shift
        tl.store(out + index[:, None] * WIDTH + column[None, :], result.to(out.dtype.element_ty), mask=inside)


@triton.jit
def _projection_gradient_kernel(
    gradient, bank, picks, alphas, partials,
    total, span, row_stride, column_stride, class_stride, variant_stride, text_stride,
    WIDTH: tl.constexpr, TEXT: tl.constexpr, DOT: tl.constexpr, PRECISION: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    text = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column = tl.program_id(1).to(tl.int64) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    part = tl.program_id(2).to(tl.int64)
    result = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for step in range(0, span, TILE_DEPTH):
        index = part * span + step + tl.arange(0, TILE_DEPTH)
        live = index < total
        label = tl.load(picks + 2 * index, mask=live, other=0).to(tl.int64)
        variant = tl.load(picks + 2 * index + 1, mask=live, other=0).to(tl.int64)
        alpha = tl.load(alphas + index, mask=live, other=0.0)
        deltas = bank + label * class_stride + variant * variant_stride
        delta = tl.load(
            deltas[None, :] + text[:, None] * text_stride,
            mask=(text < TEXT)[:, None] & live[None, :],
            other=0.0,
        )
        upstream = tl.load(
            gradient + index[:, None] * row_stride + column[None, :] * column_stride,
            mask=live[:, None] & (column < WIDTH)[None, :],
            other=0.0,
        )
        # α goes with the left factor, which tensor cores can take straight from registers.
        scaled = (delta.to(tl.float32) * alpha[None, :]).to(DOT)
        result = tl.dot(scaled, upstream.to(DOT), result, input_precision=PRECISION)
    inside = (text < TEXT)[:, None] & (column < WIDTH)[None, :]
    tl.store(partials + (part * WIDTH + column[None, :]) * TEXT + text[:, None], result, mask=inside)


@triton.jit
def _sum_kernel(
    terms, out, count, width, row_stride, term_stride, column_stride,
    TILE_TERMS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    tiles = (width + TILE_COLUMNS - 1) // TILE_COLUMNS
    row = (tl.program_id(0) // tiles).to(tl.int64)
    column = (tl.program_id(0) % tiles).to(tl.int64) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    result = tl.zeros((TILE_TERMS, TILE_COLUMNS), tl.float32)
    for start in range(0, count, TILE_TERMS):
        term = (start + tl.arange(0, TILE_TERMS)).to(tl.int64)
        result += tl.load(
            terms + row * row_stride + term[:, None] * term_stride + column[None, :] * column_stride,
            mask=(term < count)[:, None] & (column < width)[None, :],
            other=0.0,
        ).to(tl.float32)
    tl.store(out + row * width + column, tl.sum(result, 0), mask=column < width)


INTERPRETED = not isinstance(_sum_kernel, triton.JITFunction)


def augment(
    features: Tensor, projection: Tensor | None, sampling: Sampling, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """The augmented features as `dtype`, with each draw's (label, variant) and α for the backward pass."""
    labels, bank, seed, positions, draws, strength = sampling
    batch, width = features.shape
    out, picks, alpha = empty_draws(features, draws, dtype)
    if projection is None:
        options = _dot_options(torch.float32, bank) | {"TILE_ROWS": 32, "TILE_COLUMNS": 128}
    else:
        options = _dot_options(projection.dtype, bank)
    row_tiles = triton.cdiv(batch * draws, options["TILE_ROWS"])
    groups = min(triton.cdiv(width, options["TILE_COLUMNS"]), _PROGRAMS // max(row_tiles, 1))
    with torch.cuda.device_of(features):
        _augment_kernel[row_tiles, max(groups, 1)](
            features, projection, labels.contiguous(), bank, seed, positions.contiguous(), out, picks, alpha,
            batch * draws, bank.shape[0], bank.shape[1], strength,
            *features.stride(), *((0, 0) if projection is None else projection.stride()), *bank.stride(),
            DRAWS=draws, WIDTH=width, TEXT=bank.shape[2], **options,
        )  # fmt: skip
    return out, picks, alpha


def projection_gradient(
    gradient: Tensor, bank: Tensor, picks: Tensor, alpha: Tensor, dtype: torch.dtype
) -> Tensor:
    """Σ α · gradientᵀ Δ over all draws, multiplied as `dtype` and summed in float32: [width, text_dim]."""
    gradient = gradient.flatten(0, 1)
    (total, width), text_dim = gradient.shape, bank.shape[2]
    options = _dot_options(dtype, bank, gradient)
    tiles = triton.cdiv(text_dim, options["TILE_ROWS"]), triton.cdiv(width, options["TILE_COLUMNS"])
    # Too few tiles to fill a GPU, so the draws are split into parts, which are then added in a fixed order.
    parts = max(1, min(_PROGRAMS // math.prod(tiles), total // 512))
    span = triton.cdiv(total, parts * options["TILE_DEPTH"]) * options["TILE_DEPTH"]
    partials = gradient.new_empty((1, parts, width * text_dim), dtype=torch.float32)
    with torch.cuda.device_of(gradient):
        _projection_gradient_kernel[(*tiles, parts)](
            gradient, bank, picks.contiguous(), alpha.contiguous(), partials,
            total, span, *gradient.stride(), *bank.stride(), WIDTH=width, TEXT=text_dim, **options,
        )  # fmt: skip
    return (partials if parts == 1 else sum_draws(partials)).view(width, text_dim)


def sum_draws(terms: Tensor) -> Tensor:
    """[rows, draws, width] summed to float32 [rows, width]."""
    rows, count, width = terms.shape
    out = terms.new_empty((rows, width), dtype=torch.float32)
    columns = 1024
    with torch.cuda.device_of(terms):
        _sum_kernel[(rows * triton.cdiv(width, columns),)](
            terms,
            out,
            count,
            width,
            *terms.stride(),
            TILE_TERMS=4,
            TILE_COLUMNS=columns,
            enable_fp_fusion=True,
        )
    return out


def _dot_options(dtype: torch.dtype, *loaded: Tensor) -> dict[str, Any]:
    """How to multiply as `dtype`: tiles that spill no register and fit 99 KB of shared memory."""
    dot = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}[dtype]
    if INTERPRETED and dtype == torch.bfloat16:
        dot = tl.float32  # the interpreter's bfloat16 arithmetic is silently wrong
    # Triton's own default for float32 is TF32. PyTorch's is not, and we follow its setting.
    tf32 = dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    tf32 = tf32 and not torch.version.hip
    narrow = dtype.itemsize == 2 and all(tensor.itemsize == 2 for tensor in loaded)
    return {
        "DOT": dot,
        "PRECISION": "tf32" if tf32 else "ieee",
        "TILE_ROWS": 128,
        "TILE_COLUMNS": 64 if dtype == torch.float32 else 128,
        "TILE_DEPTH": 64 if narrow else 16 if dtype == torch.float32 and not tf32 else 32,
        "num_warps": 8,
        "num_stages": 3,
        "enable_fp_fusion": True,
    }
