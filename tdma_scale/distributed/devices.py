"""The device that this process computes on, and how much fits on it."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

# For a pass without gradients. Training measures its backbone instead.
GPU_BYTES_PER_PIXEL = 2800
CPU_PIXELS = 32 * 224**2


def cpu_requested() -> bool:
    return os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true")


def best_device() -> torch.device:
    if cpu_requested():
        return torch.device("cpu")
    if torch.cuda.is_available():
        return torch.device("cpu" if unusable_gpu() else "cuda")
    alone = int(os.environ.get("WORLD_SIZE", "1")) == 1  # no collective runs on a Mac's GPU
    return torch.device("mps" if alone and torch.backends.mps.is_available() else "cpu")


def unusable_gpu() -> str | None:
    """What was found and what to install, if this machine has an NVIDIA GPU that this torch cannot use."""
    if torch.cuda.is_available():
        built = [
            int(match[1]) for arch in torch.cuda.get_arch_list() if (match := re.match(r"sm_(\d+)", arch))
        ]
        major, minor = torch.cuda.get_device_capability()
        if not built or 10 * major + minor >= min(built):
            return None
        return (
            f"Found {torch.cuda.get_device_name()} (sm_{major}{minor}), but torch {torch.__version__} has "
            f"kernels only from sm_{min(built)} on. Install a CUDA 12.6 build of torch, for older GPUs."
        )
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    answer = subprocess.run(query, capture_output=True, text=True, check=False)
    if answer.returncode or not answer.stdout.strip():
        return None
    name, _, driver = answer.stdout.splitlines()[0].rpartition(", ")
    found = f"Found {name} with driver {driver}, but torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{found} is built without CUDA. Install a CUDA build of torch."
    return (
        f"{found} is built for CUDA {torch.version.cuda} and cannot start on it. CUDA 13 needs driver 580 or "
        "later: upgrade the driver, or install a CUDA 12.6 build of torch."
    )


@contextmanager
def exact_fp32() -> Iterator[None]:
    """By default cuDNN rounds the inputs of fp32 convolutions to 10 bits (TF32)."""
    cudnn: Any = torch.backends.cudnn
    before = cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision
    cudnn.allow_tf32 = False  # PyTorch's compiler reads this older flag, which must agree with those two
    try:
        yield
    finally:
        cudnn.allow_tf32 = before[0] == "tf32"
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = before


def gpu_memory(device: torch.device) -> int:
    """The bytes that this process may use. Not what is free, which would make runs differ."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory()
    share = torch.cuda.get_per_process_memory_fraction(device.index)
    return int(torch.cuda.get_device_properties(device).total_memory * share)


def device_batch(asked: int | None, image_size: int, device: torch.device) -> int:
    """The most images to send through the backbone at once."""
    if asked:
        return asked
    pixels = CPU_PIXELS if device.type == "cpu" else gpu_memory(device) // GPU_BYTES_PER_PIXEL
    return power_of_two(pixels // image_size**2)


def power_of_two(rows: int) -> int:
    """The largest within `rows`, and at least 2."""
    return 1 << (max(2, rows).bit_length() - 1)
