"""Asking a run to save and stop."""

import os
import signal
import threading
from types import FrameType
from typing import Any, Self

SIGNALS = (signal.SIGTERM, signal.SIGINT)
_LAUNCHED = "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ
_PARENT = os.getppid()


class Stopped(SystemExit):
    """The run was asked to stop and has saved. The exit status is a shell's for that signal."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopRequests:
    """While this is open, SIGTERM and Ctrl-C are noted, for the step loop to act on."""

    def __init__(self) -> None:
        self._received = 0
        self._before: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in SIGNALS}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, handler)

    def pending(self) -> int:
        """The signal to stop for, or 0."""
        # Workers outlive a killed launcher, and would keep its successor out of the output folder.
        orphaned = _LAUNCHED and os.getppid() != _PARENT
        return self._received or signal.SIGTERM * orphaned

    def _note(self, number: int, _frame: FrameType | None) -> None:
        self._received = number
