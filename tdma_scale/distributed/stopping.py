"""Asking a run to stop."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self

SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LAUNCHED = "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ
_PARENT = os.getppid()


class Stopped(SystemExit):
    """The run was asked to stop. The exit status is a shell's for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopRequests:
    """While this is open, SIGTERM and Ctrl-C raise `Stopped`, unless the step loop has deferred them."""

    def __init__(self) -> None:
        self._received = 0
        self._deferred_until = -math.inf
        self._before: dict[int, Any] = {}
        self._reminder: threading.Timer | None = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in SIGNALS}
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._reminder:
            self._reminder.cancel()
        for number, handler in self._before.items():
            signal.signal(number, handler)
        # Whatever broke while the ranks were leaving broke because of that.
        if self._received and not isinstance(error, Stopped):
            raise Stopped(self._received) from None

    def pending(self) -> int:
        """The signal to stop for, or 0."""
        # Workers outlive a killed launcher, and would keep its successor out of the output folder.
        orphaned = _LAUNCHED and os.getppid() != _PARENT
        return self._received or signal.SIGTERM * orphaned

    @contextmanager
    def deferred(self, seconds: float = math.inf) -> Iterator[None]:
        """Only note a request, for `pending` to give, unless the block takes longer than `seconds`."""
        before, self._deferred_until = self._deferred_until, time.monotonic() + seconds
        try:
            yield
        finally:
            self._deferred_until = before

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self._received = number
        if self._reminder:
            self._reminder.cancel()
        if time.monotonic() > self._deferred_until:
            raise Stopped(number)
        self._reminder = threading.Timer(1, signal.pthread_kill, (threading.get_ident(), number))
        self._reminder.daemon = True
        self._reminder.start()
