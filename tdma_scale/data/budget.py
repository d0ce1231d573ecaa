"""Bounds on the memory that loading holds at one time."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager


class Budget:
    def __init__(self, amount: int) -> None:
        self._whole = self._free = amount
        self._queue, self._freed = threading.Lock(), threading.Condition()

    @contextmanager
    def room_for(self, amount: int) -> Iterator[None]:
        """Wait until this much is free. More than the whole goes alone. Never nest two on one budget."""
        share = min(amount, self._whole)
        with self._queue, self._freed:  # The queue keeps small requests from starving a large one.
            self._freed.wait_for(lambda: self._free >= share)
            self._free -= share
        try:
            yield
        finally:
            with self._freed:
                self._free += share
                self._freed.notify()


DECODING = Budget(64_000_000)  # pixels, in the whole process: 256 MB as Pillow holds them


def runs_within(amounts: Sequence[int], most: int) -> Iterator[slice]:
    """Cut into consecutive runs that each add up to `most` or less. A larger item is a run of its own."""
    start = total = 0
    for end, amount in enumerate(amounts):
        if end > start and total + amount > most:
            yield slice(start, end)
            start, total = end, 0
        total += amount
    if amounts:
        yield slice(start, len(amounts))
