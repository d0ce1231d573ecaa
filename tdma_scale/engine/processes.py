"""The processes of a run: joining them, and the few things they say to each other outside a step."""

import ctypes
import hashlib
import os
import platform
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from accelerate import Accelerator, DistributedType
from accelerate.utils import DistributedDataParallelKwargs, InitProcessGroupKwargs
from torch import Tensor

from tdma_scale.engine import zero
from tdma_scale.recipe.schema import Recipe
from tdma_scale.results.run_files import TRACKING
from tdma_scale.shards.errors import UserError
from tdma_scale.shards.plan import Placement

T = TypeVar("T")
STEP_TIMEOUT = timedelta(minutes=30)
NO_TIMEOUT = timedelta(days=20)
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from malloc.h


class SharedError(UserError):
    """Raised on every rank at the same point, so the ranks are still in step after it."""


class Diverged(SharedError):
    """Training has produced NaN."""


class Processes:
    """This process's place in the run. Without an accelerator it is alone, on the best device."""

    def __init__(self, accelerator: Any = None) -> None:
        self.accelerator = accelerator
        self.rank: int = accelerator.process_index if accelerator else 0
        self.world: int = accelerator.num_processes if accelerator else 1
        device = accelerator.device if accelerator else torch.device("cuda" if _on_gpu() else "cpu")
        # CPU ranks get `cpu:0`, which safetensors rejects.
        self.device: torch.device = device if device.type != "cpu" else torch.device("cpu")
        self.is_main = self.rank == 0
        # A peer's death ends a wait on this group at once; a peer's slowness never does.
        self._patient: Any = dist.new_group(backend="gloo", timeout=NO_TIMEOUT) if self.world > 1 else None
        self._host: Any = dist.new_group(backend="gloo", timeout=STEP_TIMEOUT) if self.world > 1 else None
        firsts = self.gather(not accelerator or accelerator.is_local_main_process)
        self.placement = Placement(self.rank, self.world, sum(firsts[: self.rank + 1]) - 1, sum(firsts))

    @property
    def engine(self) -> str:
        if self.accelerator and self.accelerator.distributed_type == DistributedType.DEEPSPEED:
            return "deepspeed"
        return "ddp" if self.world > 1 else "single"

    def workers(self, wanted: int) -> int:
        """Decoders for this process, at most its share of the node's cores."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(wanted, max(1, cores * self.placement.nodes // self.world))

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank, however long the slowest takes."""
        if self.world == 1:
            return [value]
        values: list[Any] = [None] * self.world
        dist.all_gather_object(values, value, group=self._patient)
        return values

    def agree(self, value: str, complaint: str) -> None:
        if len(set(self.gather(hashlib.sha256(value.encode()).digest()))) > 1:
            raise SharedError(complaint)

    def on_main(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank while the rest wait. All get its result, or its complaint."""
        if self.world == 1:
            return work()
        message: list[Any] = [None, None]
        if self.is_main:
            try:
                message[0] = work()
            except (UserError, OSError) as error:
                message[1] = (Diverged if isinstance(error, Diverged) else SharedError)(str(error))
        dist.broadcast_object_list(message, src=0, group=self._patient)
        if message[1] is not None:
            raise message[1]
        result: T = message[0]
        return result

    def total(self, values: Tensor) -> Tensor:
        """The sum over ranks, on the host."""
        values = values.to("cpu", copy=True)
        if self.world > 1:
            dist.all_reduce(values, group=self._host)
        return values

    def largest(self, number: int) -> int:
        if self.world == 1:
            return number
        shared = torch.tensor(number)
        dist.all_reduce(shared, dist.ReduceOp.MAX, group=self._host)
        return int(shared)

    def add_up(self, values: Tensor) -> Tensor:
        """Replace `values`, which are on the device, with their sum over ranks."""
        if self.world > 1:
            dist.all_reduce(values)
        return values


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
    on_gpu = _on_gpu()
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


def _on_gpu() -> bool:
    return torch.cuda.is_available() and os.environ.get("ACCELERATE_USE_CPU", "").lower() not in ("1", "true")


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
