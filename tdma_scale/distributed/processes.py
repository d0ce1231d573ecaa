"""The processes of a run, and the few things they say to each other outside a step."""

import hashlib
import io
import pickle
import threading
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tdma_scale.distributed.devices import best_device
from tdma_scale.errors import Diverged, SharedError, UserError
from tdma_scale.shards.sampling.plan import Placement
from tdma_scale.shards.workers import usable_cores

STEP_TIMEOUT = timedelta(minutes=30)
NO_TIMEOUT = timedelta(days=20)
FAILURE_TIMEOUT = timedelta(seconds=20)  # for the other ranks to meet the failure that one has met
_PIECE_BYTES = 1 << 28


class _Groups(NamedTuple):
    patient: Any  # a peer's death ends a wait on it at once; a peer's slowness never does
    host: Any
    stops: Any
    failures: Any


@cache
def _groups(_world: object) -> _Groups:
    """Made once, however many runs a sweep or a notebook has."""
    timeouts = NO_TIMEOUT, STEP_TIMEOUT, STEP_TIMEOUT, FAILURE_TIMEOUT
    return _Groups(*(dist.new_group(backend="gloo", timeout=timeout) for timeout in timeouts))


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
        self._groups = _groups(dist.group.WORLD) if self.world > 1 else _Groups(None, None, None, None)
        self.leaders = self.gather(not accelerator or accelerator.is_local_main_process)  # of their nodes
        node = sum(self.leaders[: self.rank + 1]) - 1
        self.placement = Placement(self.rank, self.world, node, sum(self.leaders))

    @property
    def engine(self) -> str:
        if self.accelerator and self.accelerator.distributed_type == "DEEPSPEED":
            return "deepspeed"
        return "ddp" if self.world > 1 else "single"

    def workers(self, wanted: int) -> int:
        """Decoders for this process, at most its share of the node's cores."""
        return min(wanted, max(1, usable_cores() * self.placement.nodes // self.world))

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank, however long the slowest takes."""
        if self.world == 1:
            return [value]
        values: list[Any] = [None] * self.world
        _wait(dist.barrier(self._groups.patient, async_op=True))
        dist.all_gather_object(values, value, group=self._groups.patient)
        return values

    def agree(self, value: str, complaint: str) -> None:
        if len(set(self.gather(hashlib.sha256(value.encode()).digest()))) > 1:
            raise SharedError(complaint)

    def on_main[T](self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank while the rest wait. All get its result, or its failure."""
        if self.world == 1:
            return work()
        result: Any = None
        failure: UserError | None = None
        try:
            result = work() if self.is_main else None
        except (UserError, OSError) as error:
            failure = (Diverged if isinstance(error, Diverged) else SharedError)(str(error))
        except Exception:
            failure = SharedError(traceback.format_exc())
        result, failure = self._broadcast((result, failure))
        if failure is not None:
            raise failure
        return result  # type: ignore[no-any-return]

    def all_reduce_on_host(self, values: Tensor) -> Tensor:
        """The sum over ranks, as a new tensor on the host."""
        values = values.to("cpu", copy=True)
        if self.world > 1:
            _wait(dist.all_reduce(values, group=self._groups.host, async_op=True))
        return values

    def all_reduce(self, values: Tensor) -> Tensor:
        """Replace `values`, which are on the device, with their sum over ranks."""
        if self.world > 1:
            dist.all_reduce(values)
        return values

    def largest_soon(self, number: int) -> Callable[[], int]:
        """Start finding the largest of the ranks' numbers, and return what waits for it."""
        if self.world == 1:
            return lambda: number
        shared = torch.tensor(number)
        work = dist.all_reduce(shared, dist.ReduceOp.MAX, group=self._groups.stops, async_op=True)
        return lambda: _wait(work) or int(shared)

    def _broadcast(self, value: Any) -> Any:
        """The first rank's value. Only its outline is pickled: its tensors travel as they are."""
        group, outline = self._groups.patient, _Outline()
        if self.is_main:
            outline.dump(value)
        message: list[Any] = [outline.text.getvalue(), [(part.shape, part.dtype) for part in outline.tensors]]
        _wait(dist.barrier(group, async_op=True))
        dist.broadcast_object_list(message, src=0, group=group)
        tensors = (
            outline.tensors if self.is_main else [torch.empty(size, dtype=kind) for size, kind in message[1]]
        )
        for tensor in tensors:
            for piece in tensor.view(-1).view(torch.uint8).split(_PIECE_BYTES) if tensor.numel() else ():
                dist.broadcast(piece, src=0, group=group)
        if self.is_main:
            return value
        reader = pickle.Unpickler(io.BytesIO(message[0]))
        reader.persistent_load = tensors.__getitem__  # type: ignore[method-assign]
        return reader.load()


def failed_alike(error: Exception) -> bool:
    """Whether every rank has just met this same failure, so that they are still in step."""
    if isinstance(error, SharedError) or not dist.is_initialized() or dist.get_world_size() == 1:
        return True
    place = [type(error).__name__, *(frame.lineno for frame in traceback.extract_tb(error.__traceback__))]
    places: list[Any] = [None] * dist.get_world_size()
    try:
        dist.all_gather_object(places, place, group=_groups(dist.group.WORLD).failures)
    except RuntimeError:  # the others did not come
        return False
    return all(other == place for other in places)


class _Outline(pickle.Pickler):
    def __init__(self) -> None:
        self.text = io.BytesIO()
        self.tensors: list[Tensor] = []
        super().__init__(self.text)

    def persistent_id(self, value: Any) -> int | None:
        if not isinstance(value, Tensor):
            return None
        self.tensors.append(value.detach().cpu().contiguous())
        return len(self.tensors) - 1


def _wait(work: Any) -> Any:
    """Unlike `work.wait()`, this lets a signal's handler run."""
    done = threading.Event()
    work.get_future().add_done_callback(lambda _: done.set())
    while not done.wait(0.1):  # a signal that comes just as a wait begins does not end it
        pass
    work.wait()
