"""Whether a shortcut that magnifies rounding errors is safe."""

import torch
from torch import Tensor


def multiplies_in_float32(tensor: Tensor) -> bool:
    """On a CPU. Autocast and `torch.set_float32_matmul_precision` both let products round to fewer bits."""
    return (
        tensor.device.type == "cpu"
        and tensor.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
    )
