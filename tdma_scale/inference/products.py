"""Running a frozen network at the processor's full speed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tdma_scale.kernels.cpu.linear import has_one_dnn, one_dnn_linear


@contextmanager
def fast_inference(device: torch.device) -> Iterator[None]:
    """`no_grad`, with a CPU's float32 linear layers sent to oneDNN. Eager PyTorch's MKL is slower on AMD."""
    with torch.no_grad(), _OneDnnProducts() if has_one_dnn(device) else nullcontext():
        yield


class _OneDnnProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if len(args) == 3 and not kwargs and not torch.is_autocast_enabled("cpu"):
            if func is torch.nn.functional.linear:
                return one_dnn_linear(*args)
            if func is torch.addmm and args[0].ndim == 1:  # GPT-2's layers
                return one_dnn_linear(args[1], args[2].T, args[0])
        return func(*args, **(kwargs or {}))
