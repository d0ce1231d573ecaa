"""Joining whatever launched this process."""

import ipaddress
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch.distributed.rendezvous import rendezvous

from tdma_scale.distributed.devices import best_device, cpu_requested, unusable_gpu
from tdma_scale.distributed.processes import STEP_TIMEOUT, Processes
from tdma_scale.distributed.stopping import Stopped
from tdma_scale.engine.launch import deepspeed_config
from tdma_scale.errors import UserError
from tdma_scale.recipe.schema import Recipe
from tdma_scale.runs.files import TRACKING
from tdma_scale.terminal import remarks


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """What the backbone computes in. Weights, the head and the loss stay in fp32."""
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision in ("auto", "fast") and asked in ("bf16", "fp16"):
        precision = asked
    elif precision in ("auto", "fast") and device.type == "cuda":
        older = "fp32" if deepspeed_config.requested() else "fp16"
        precision = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else older
    elif precision == "fast" and device.type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        precision = "bf16"
    if precision == "fp16" and (device.type == "cpu" or deepspeed_config.requested()):
        raise UserError("fp16 needs a GPU and does not work under DeepSpeed. Use precision=bf16 or fp32.")
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32)


def join(recipe: Recipe) -> Processes:
    device, several = best_device(), int(os.environ.get("WORLD_SIZE", "1")) > 1
    if device.type == "cpu" and not cpu_requested() and (fault := unusable_gpu()):
        if several:
            raise UserError(f"{fault} To train on CPU ranks, set ACCELERATE_USE_CPU=true.")
        remarks.print(f"{fault} Until then, training runs on the CPU.")
    if several and not dist.is_initialized():
        _route_gloo()
    if zero := deepspeed_config.requested():
        deepspeed_config.prepare_process(device.type == "cuda")
    backend = None if "LOCAL_RANK" not in os.environ else "nccl" if device.type == "cuda" else "gloo"
    accelerator = Accelerator(
        # Left to itself on a CPU, Accelerate runs each launched process as if it were alone.
        cpu=device.type == "cpu" and not zero,
        mixed_precision="no",  # autocast is inside the model, and the loss scale is the stepper's
        log_with=recipe.trackers or None,
        project_dir=str(recipe.output_folder / TRACKING),
        kwargs_handlers=[
            InitProcessGroupKwargs(backend=backend, timeout=STEP_TIMEOUT),
            DistributedDataParallelKwargs(broadcast_buffers=False, gradient_as_bucket_view=True),
        ],
    )
    if accelerator.distributed_type in (DistributedType.FSDP, DistributedType.MEGATRON_LM):
        raise UserError(
            f"{accelerator.distributed_type.value} is not supported. Launch with DDP or DeepSpeed."
        )
    if zero:
        deepspeed_config.adopt(accelerator)
    if device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    return Processes(accelerator)


@contextmanager
def leaving() -> Iterator[None]:
    """For a command: the process ends with the block."""
    try:
        yield
    except Stopped as stop:
        if dist.is_initialized():  # an ordinary exit would wait for collectives that will never finish
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(int(stop.code or 1))
        raise
    if dist.is_initialized():
        dist.destroy_process_group()


def _route_gloo() -> None:
    """Point gloo at the interface that reaches the other nodes; by itself it trusts the host's name."""
    if "MASTER_ADDR" not in os.environ:
        return
    own = _address_towards(os.environ["MASTER_ADDR"])
    if os.environ.get("LOCAL_WORLD_SIZE", os.environ["WORLD_SIZE"]) != os.environ["WORLD_SIZE"]:
        # On the main node its own name may be a loopback address, so the last node says where it is.
        store, rank, world = next(rendezvous("env://", timeout=STEP_TIMEOUT))
        if rank == world - 1:
            store.set("tdma_scale/last_node", own)
        if ipaddress.ip_address(own).is_loopback:
            own = _address_towards(store.get("tdma_scale/last_node").decode())
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == own for address in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # looks up the route and sends nothing
        return str(probe.getsockname()[0])
