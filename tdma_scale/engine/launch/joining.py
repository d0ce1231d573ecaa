"""Joining whatever launched this process."""

import ctypes
import os
import platform
import socket

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs

from tdma_scale.distributed.devices import best_device
from tdma_scale.distributed.processes import STEP_TIMEOUT, Processes
from tdma_scale.engine.launch import zero
from tdma_scale.errors import UserError
from tdma_scale.recipe.schema import Recipe
from tdma_scale.runs.files import TRACKING

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


def choose_dtype(precision: str, on_gpu: bool) -> torch.dtype:
    """What the backbone computes in. Weights, the head and the loss stay in fp32."""
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision in ("auto", "fast") and asked in ("bf16", "fp16"):
        precision = asked
    elif precision in ("auto", "fast") and on_gpu:
        older = "fp32" if zero.requested() else "fp16"
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else older
    elif precision == "fast" and torch.cpu._is_avx512_bf16_supported():
        precision = "bf16"
    if precision == "fp16" and (not on_gpu or zero.requested()):
        raise UserError("fp16 needs a GPU and does not work under DeepSpeed. Use precision=bf16 or fp32.")
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)


def join(recipe: Recipe) -> tuple[Processes, torch.dtype]:
    """Join whatever launched this process."""
    on_gpu = best_device().type == "cuda"
    dtype = choose_dtype(recipe.precision, on_gpu)
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        _route_gloo()
    if zero.requested():
        zero.prepare_process(on_gpu)
    accelerator = Accelerator(
        # Left to itself on a CPU, Accelerate runs each launched process as if it were alone.
        cpu=not on_gpu and not zero.requested(),
        # Autocast is inside the model. Accelerate's own is only wanted for its fp16 loss scaler.
        mixed_precision="fp16" if dtype == torch.float16 else "no",
        log_with=recipe.trackers or None,
        project_dir=str(recipe.output_folder / TRACKING),
        kwargs_handlers=[
            InitProcessGroupKwargs(backend=_backend(on_gpu), timeout=STEP_TIMEOUT),
            DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
        ],
    )
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.MEGATRON_LM):
        raise UserError(
            f"{accelerator.distributed_type.value} is not supported. Launch with DDP or DeepSpeed."
        )
    if zero.requested():
        zero.load_models_whole()
    if on_gpu:
        torch.backends.cudnn.benchmark = True
    else:
        _reuse_freed_memory()
    return Processes(accelerator), dtype


def leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _reuse_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and faulting it in again is a tenth of a CPU step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**30)


def _backend(on_gpu: bool) -> str | None:
    return None if "LOCAL_RANK" not in os.environ else "nccl" if on_gpu else "gloo"


def _route_gloo() -> None:
    """Point gloo at the interface that reaches the main node; by itself it trusts the host's name."""
    if "GLOO_SOCKET_IFNAME" in os.environ or "MASTER_ADDR" not in os.environ:
        return
    family, kind, _, _, main = socket.getaddrinfo(os.environ["MASTER_ADDR"], 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(main)  # looks up the route and sends nothing
        own = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            os.environ["GLOO_SOCKET_IFNAME"] = name
