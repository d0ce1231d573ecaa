"""A bound on the memory of the images that a process's threads hold decoded at one time."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class PixelBudget:
    def __init__(self, pixels: int) -> None:
        self._whole = self._free = pixels
        self._queue, self._freed = threading.Lock(), threading.Condition()

    @contextmanager
    def room_for(self, pixels: int) -> Iterator[None]:
        """Wait until these fit. An image beyond the whole budget is decoded alone. Never nest these."""
        share = min(pixels, self._whole)
        with self._queue, self._freed:  # The queue keeps small images from starving a large one.
            self._freed.wait_for(lambda: self._free >= share)
            self._free -= share
        try:
            yield
        finally:
            with self._freed:
                self._free += share
                self._freed.notify()


DECODING = PixelBudget(64_000_000)  # 256 MB at Pillow's four bytes a pixel
