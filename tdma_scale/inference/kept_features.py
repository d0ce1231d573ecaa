"""Features on disk, found by the content of their images, so that no image is encoded twice."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from tdma_scale.inference.cache import MARK, Cache
from tdma_scale.inference.network import Floats

KEY_BYTES = 32
SECONDS_AT_RISK = 10.0  # the most work that a kill can lose
FILE_BYTES = 64 << 20


class KeptFeatures:
    """One network's features. A file holds a count, that many image keys, and their rows of float32.

    Leaving the `with` block, by a stop or an error too, writes what was added.
    """

    def __init__(self, cache: Cache, network_key: str) -> None:
        self._cache, self._key = cache, network_key
        self._added: dict[bytes, bytes] = {}
        self._written = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._write()

    def fill(self, features: Floats, keys: Sequence[bytes]) -> NDArray[np.int64]:
        """Set the rows that are kept, and return the numbers of the others."""
        missing: dict[bytes, list[int]] = {}
        for row, key in enumerate(keys):
            missing.setdefault(key, []).append(row)
        for path in self._cache.files(self._key):
            if not missing or missing.keys().isdisjoint(_unchecked_keys(path)):
                continue
            if (content := self._cache.read(path)) is not None:
                end = 8 + KEY_BYTES * int.from_bytes(content[:8], "little")
                rows = np.frombuffer(content, "<f4", offset=end).reshape(-1, features.shape[1])
                for key, stored in zip(_split(content[8:end]), rows, strict=True):
                    if key in missing:
                        features[missing.pop(key)] = stored
        return np.array(sorted(row for rows in missing.values() for row in rows), np.int64)

    def add(self, key: bytes, features: Floats) -> None:
        self._added[key] = features.astype("<f4").tobytes()
        overdue = time.monotonic() - self._written > SECONDS_AT_RISK
        if overdue or len(self._added) * features.nbytes >= FILE_BYTES:
            self._write()

    def _write(self) -> None:
        if self._added:
            count = len(self._added).to_bytes(8, "little")
            self._cache.write(self._key, b"".join([count, *self._added, *self._added.values()]))
        self._added, self._written = {}, time.monotonic()


def _unchecked_keys(path: Path) -> list[bytes]:
    """Enough to tell whether the file is worth reading whole."""
    try:
        with path.open("rb") as file:
            count = int.from_bytes(file.read(len(MARK) + 8)[len(MARK) :], "little")
            return _split(file.read(min(KEY_BYTES * count, path.stat().st_size)))
    except OSError:
        return []


def _split(keys: bytes) -> list[bytes]:
    return [keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)]
