"""Runs jobs on every core, in processes that do not outlive the command."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

from tdma_scale.errors import UserError

if TYPE_CHECKING:
    from rich.progress import Progress

Job = TypeVar("Job")
Result = TypeVar("Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Workers:
    def __init__(self, count: int | None = None, progress: "Progress | None" = None) -> None:
        self._count = count or usable_cores()
        self._progress = progress

    def run(
        self, work: Callable[[Job], Result], jobs: Sequence[Job], sizes: Sequence[int], title: str
    ) -> list[Result]:
        """The jobs' results, in order. Each moves the progress bar on by its size."""
        bar = self._progress
        task = bar.add_task(title, total=sum(sizes)) if bar is not None else None
        results = []
        with _mapped(work, jobs, self._count) as finished:
            for result, size in zip(finished, sizes, strict=True):
                results.append(result)
                if bar is not None and task is not None:
                    bar.advance(task, size)
        return results


@contextmanager
def _mapped[Job, Result](
    work: Callable[[Job], Result], jobs: Sequence[Job], processes: int
) -> Iterator[Iterator[Result]]:
    if processes == 1 or not jobs:
        yield map(work, jobs)
        return
    # Forked workers share the parent's imports, which take longer than a small dataset does.
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    pool = ProcessPoolExecutor(min(processes, len(jobs)), context, initializer=_start_worker)
    try:
        yield pool.map(work, jobs)
    except BrokenExecutor as error:
        raise UserError(
            "A worker process was killed, most often for lack of memory. Try again with fewer --workers."
        ) from error
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """Leave Ctrl-C to the parent, and end when it ends, however it ends."""
    # webdataset spends seconds importing torch if it can, and writes the same tars if it cannot.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
