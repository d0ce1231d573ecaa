"""The processes of a run: the few things they say to each other outside a step."""

import hashlib
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tdma_scale.distributed.devices import best_device
from tdma_scale.errors import Diverged, SharedError, UserError
from tdma_scale.shards.sampling.plan import Placement

T = TypeVar("T")
STEP_TIMEOUT = timedelta(minutes=30)
NO_TIMEOUT = timedelta(days=20)


class Processes:
    """This process's place in the run. Without an accelerator it is alone, on the best device."""

    def __init__(self, accelerator: Any = None) -> None:
        self.accelerator = accelerator
        self.rank: int = accelerator.process_index if accelerator else 0
        self.world: int = accelerator.num_processes if accelerator else 1
        device = accelerator.device if accelerator else best_device()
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
        if self.accelerator and self.accelerator.distributed_type == "DEEPSPEED":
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

    def all_reduce_on_host(self, values: Tensor) -> Tensor:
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

    def all_reduce(self, values: Tensor) -> Tensor:
        """Replace `values`, which are on the device, with their sum over ranks."""
        if self.world > 1:
            dist.all_reduce(values)
        return values
