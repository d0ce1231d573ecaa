"""Runs jobs on every core: in the calling process and, where that pays, in others that do not outlive it.

Forking a process that has threads can hang, and the standard library's other ways to start one run the
caller's script again. loky starts a new interpreter that does neither.
"""

import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from tdma_scale.errors import UserError

if TYPE_CHECKING:
    from rich.progress import Progress

WORTH_A_PROCESS = 0.8  # seconds of work left; a new process takes about half of that to import its modules
_TICK = 0.05  # seconds


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


class Workers:
    """`count` processes, the caller's among them. The others end with the `with` block."""

    def __init__(self, count: int | None = None, progress: "Progress | None" = None) -> None:
        self._count = count or usable_cores()
        self._progress = progress
        self._pool: Any = None
        self._starting = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run[Job, Result](
        self, work: Callable[[Job], Result], jobs: Sequence[Job], sizes: Sequence[int], title: str
    ) -> list[Result]:
        """The jobs' results, in order. Each moves the progress bar on by its size."""
        bar = self._progress
        task = bar.add_task(title, total=sum(sizes)) if bar is not None else None
        results: list[Future[Result]] = [Future() for _ in jobs]
        waiting, started, others = deque(range(len(jobs))), time.monotonic(), min(self._count, len(jobs)) - 1

        def take_jobs(do: Callable[[Job], Result]) -> None:
            for number in _taken_from(waiting):
                try:
                    results[number].set_result(do(jobs[number]))
                except Exception as error:
                    waiting.clear()
                    results[number].set_exception(error)
                    raise
                if bar is not None and task is not None:
                    bar.advance(task, sizes[number])

        def seconds_left() -> float:
            return (time.monotonic() - started) * len(waiting) / max(1, len(jobs) - len(waiting))

        def lend_a_process() -> None:
            while waiting and self._pool is None and seconds_left() < WORTH_A_PROCESS:
                time.sleep(_TICK)
            # A job's error is in its result. If no process starts, the caller does all the jobs.
            with suppress(Exception):
                with self._starting:
                    if not waiting:
                        return
                    pool = self._pool = self._pool or _start_pool(others)
                # No job is held back for a process that is still importing.
                pool.submit(_import, (work.func if isinstance(work, partial) else work).__module__).result()
                take_jobs(lambda job: pool.submit(work, job).result())

        try:
            for _ in range(others):
                threading.Thread(target=lend_a_process, daemon=True).start()
            take_jobs(work)
            # Jobs are taken in order, so one that failed comes before any that was dropped.
            return [result.result() for result in results]
        except BaseException as error:
            waiting.clear()
            self._stop()  # so that nothing is still being written when the caller clears up
            if bar is not None and task is not None:
                bar.remove_task(task)
            if isinstance(error, BrokenExecutor):
                raise UserError(
                    "A worker process was killed, most often for lack of memory. "
                    "Try again with fewer --workers."
                ) from error
            raise

    def _stop(self) -> None:
        with self._starting:
            if self._pool is not None:
                self._pool.shutdown(kill_workers=True)
            self._pool = None


def _taken_from(waiting: deque[int]) -> Iterator[int]:
    with suppress(IndexError):
        while True:
            yield waiting.popleft()


def _start_pool(processes: int) -> Any:
    from loky import ProcessPoolExecutor  # type: ignore[import-untyped]

    pool = ProcessPoolExecutor(
        processes, initializer=_start_worker, initargs=(os.getpid(),), env={"OPENBLAS_NUM_THREADS": "1"}
    )
    pool.submit(int)  # The first job starts the processes.
    return pool


def _import(module: str) -> None:
    import_module(module)


def _start_worker(parent: int) -> None:
    """Leave Ctrl-C to the parent, and end when it ends, however it ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_TICK)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
