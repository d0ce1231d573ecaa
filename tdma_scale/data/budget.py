"""Bounds on the memory that loading holds at one time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

# Pillow holds four bytes a pixel. No thread starts before an image needs it.
_LANES = (
    (16_000_000, ThreadPoolExecutor(1, "tdma-huge-image")),
    (4_000_000, ThreadPoolExecutor(8, "tdma-large-image")),
)


class Budget:
    def __init__(self, amount: int) -> None:
        self._whole = self._free = amount
        self._queue, self._freed = threading.Lock(), threading.Condition()

    @contextmanager
    def room_for(self, amount: int) -> Iterator[None]:
        """Wait until this much is free. More than the whole goes alone."""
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


def decode_in_turn[T](pixels: int, decode: Callable[[], T]) -> T:
    """Call `decode`, which holds this many pixels. Large images queue for a few threads of their own.

    Taking turns in the callers' threads would not do: malloc keeps what a thread has freed for that thread.
    """
    lane = next((threads for least, threads in _LANES if pixels > least), None)
    return lane.submit(decode).result() if lane else decode()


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
