"""Float32 products through oneDNN. It uses AVX-512 on AMD processors, where PyTorch's BLAS does not."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FEWEST_MULTIPLICATIONS = 2**22  # below this, the call costs more than it saves


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, on any device."""
    if (
        not torch.compiler.is_compiling()
        and rows.is_cpu
        and rows.ndim == 2
        and rows.dtype == weight.dtype == torch.float32
        and rows.shape[0] * weight.numel() >= _FEWEST_MULTIPLICATIONS
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and torch.backends.mkldnn.is_available()
        and torch.backends.mkldnn.enabled
        and not torch.is_autocast_enabled("cpu")
    ):
        product: Tensor = _Linear.apply(rows, weight, bias)
        return product
    return functional.linear(rows, weight, bias)


def one_dnn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product alone, without a gradient."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        # oneDNN reads a transposed weight in place, but is very slow on one with gaps.
        return one_dnn_linear(rows, weight if weight.T.is_contiguous() else weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(upstream, weight.T) if needed[0] else None,
            linear(upstream.T, rows.T) if needed[1] else None,
            upstream.sum(0) if needed[2] else None,
        )
