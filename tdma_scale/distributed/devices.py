"""The device that this process computes on, and how much fits on it."""

import math
import os

import torch

# ResNeXt-50 needs about 70 MB for each 224-pixel image in bf16. This leaves room for larger nets.
GPU_BYTES_PER_PIXEL = 2800
CPU_PIXELS = 32 * 224**2


def best_device() -> torch.device:
    forbidden = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")
    return torch.device("cuda" if torch.cuda.is_available() and not forbidden else "cpu")


def device_batch(asked: int | None, image_size: int, device: torch.device) -> int:
    """The most images to send through the backbone at once."""
    if asked:
        return asked
    pixels = CPU_PIXELS
    if device.type == "cuda":
        pixels = torch.cuda.get_device_properties(device).total_memory // GPU_BYTES_PER_PIXEL
    return max(2, 1 << int(math.log2(max(1, pixels // image_size**2))))
