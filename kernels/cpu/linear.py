"""Float32 products through oneDNN. It uses AVX-512 on AMD processors, where PyTorch's BLAS does not."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_FEWEST_MULTIPLICATIONS = 2**22  # below this, the call costs more than it saves


def has_one_dnn(device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    if not (device.type == "cpu" and torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    return dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def suits_one_dnn(rows: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and has_one_dnn(rows.device)
        and rows.ndim == 2
        and rows.dtype == weight.dtype == torch.float32
        and rows.shape[0] * weight.numel() >= _FEWEST_MULTIPLICATIONS
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and not torch.is_autocast_enabled("cpu")
    )


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, on any device."""
    product: Tensor = (_Linear.apply if suits_one_dnn(rows, weight) else functional.linear)(
        rows, weight, bias
    )
    return product


def one_dnn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The product alone, without a gradient."""
    # oneDNN reads a transposed weight in place. It is very slow on one with gaps, and misreads such a bias.
    weight = weight if weight.T.is_contiguous() else weight.contiguous()
    bias = None if bias is None else bias.contiguous()
    product: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return product


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows, weight)
        return one_dnn_linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (rows, weight), needed = ctx.saved_tensors, ctx.needs_input_grad
        return (
            linear(upstream, weight.T) if needed[0] else None,
            linear(upstream.T, rows.T) if needed[1] else None,
            upstream.sum(0) if needed[2] else None,
        )
