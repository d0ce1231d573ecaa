"""Waits that can always be ended.

Requests run on daemon threads, which never keep the process alive. Their caller only watches, in short naps,
so a signal reaches the main thread and a `Stop` reaches any other.
"""

import asyncio
import math
import os
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from functools import cache
from typing import Any

NAP_SECONDS = 0.1
PROGRESS_BYTES = 64_000  # Less than this is a trickle, and counts as silence.


class Stop(threading.Event):
    """Ends the waits that were given it, with `CancelledError`. The interpreter's exit does so too."""

    _next_look = 0.0

    def check(self) -> None:
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + 0.5
            if threading.current_thread() is not threading.main_thread() and _exiting():
                self.set()
        if self.is_set():
            raise CancelledError

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.wait(min(left, NAP_SECONDS))
            self.check()

    def result[T](self, future: Future[T], deadline: float = math.inf) -> T:
        """Python can miss a signal that comes just as a wait begins, so no wait is longer than a nap."""
        try:
            while time.monotonic() < deadline:
                finished, _ = wait([future], NAP_SECONDS)
                self.check()
                if finished:
                    return future.result()
            raise TimeoutError
        finally:
            future.cancel()


class Watch:
    """The patience for one try. It runs out after `seconds` without progress."""

    def __init__(self, stop: Stop, seconds: float) -> None:
        self._stop, self._seconds = stop, seconds
        self._deadline, self._bytes = time.monotonic() + seconds, 0

    def received(self, count: int) -> None:
        self._bytes += count

    def result[T](self, future: Future[T]) -> T:
        if self._bytes >= PROGRESS_BYTES:
            self._deadline, self._bytes = time.monotonic() + self._seconds, 0
        return self._stop.result(future, self._deadline)

    def call[T](self, function: Callable[..., T], *arguments: Any, **options: Any) -> T:
        return self.result(_DAEMONS.submit(function, *arguments, **options))

    def run[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return self.result(asyncio.run_coroutine_threadsafe(coroutine, event_loop()))


def event_loop() -> asyncio.AbstractEventLoop:
    with _STARTING:
        return _event_loop(os.getpid())


@cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DAEMONS)  # where host names are looked up
    threading.Thread(target=loop.run_forever, name="tdma-network", daemon=True).start()
    return loop


class _Daemons(ThreadPoolExecutor):
    """A thread for each call. Python would wait at exit for those of a real pool."""

    def submit[T](self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(function(*arguments, **options))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=work, name="tdma-request", daemon=True).start()
        return future


def _exiting() -> bool:
    """At exit Python waits for thread pools before it runs any hook, but first makes them refuse work."""
    try:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(int)
    except RuntimeError:
        return True
    return False


_DAEMONS, _STARTING = _Daemons(), threading.RLock()
