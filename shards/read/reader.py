"""Reads samples out of tars through the index, and checks every record that it reads."""

import hashlib
import os
import zlib
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tdma_scale.errors import DatasetError
from tdma_scale.shards.format.index import Index
from tdma_scale.shards.format.manifest import StoredFile
from tdma_scale.shards.read.failures import damaged, wrong_size
from tdma_scale.shards.read.remote.waiting import Stop

OPEN_SHARDS = 128  # Opening is slow on a cluster's file system, and a process may often hold only 1,024.


class Record(NamedTuple):
    sample: int
    start: int
    end: int
    crc32: int
    offset: int
    size: int


class Session(Protocol):
    def prefetch(self, files: Sequence[StoredFile]) -> None: ...
    def read(
        self, wanted: dict[StoredFile, list[Record]], awaited: Collection[StoredFile]
    ) -> list[bytes]: ...
    def close(self) -> None: ...


class Reader:
    """Reads one split, from any number of threads. Closing it ends its downloads and frees those threads."""

    def __init__(self, index: Index, shards: list[StoredFile], session: Session) -> None:
        self._index, self._shards, self._session = index, shards, session
        self._upcoming: tuple[int, ...] = ()

    def prefetch(self, shards: tuple[int, ...]) -> None:
        """Say which shards to have at hand from now on, in the order of need."""
        if shards is not self._upcoming and shards != self._upcoming:
            self._session.prefetch([self._shards[shard] for shard in shards])
        self._upcoming = shards

    def read(self, samples: NDArray[np.int64], awaited: Sequence[int] = ()) -> list[bytes]:
        """Each sample's image. Remote shards in `awaited` are worth downloading whole for it."""
        index = self._index
        rows, places = np.unique(samples, return_inverse=True)
        shards = index.shard[rows]
        starts = np.where((rows > 0) & (index.shard[rows - 1] == shards), index.end[rows - 1], 0)
        columns = rows, starts, index.end[rows], index.crc32[rows], index.offset[rows], index.size[rows]
        by_shard: dict[int, list[Record]] = {}
        for shard, *fields in zip(shards.tolist(), *(column.tolist() for column in columns), strict=True):
            by_shard.setdefault(shard, []).append(Record(*fields))
        wanted = {self._shards[shard]: records for shard, records in by_shard.items()}
        images = self._session.read(wanted, {self._shards[shard] for shard in by_shard if shard in awaited})
        return [images[place] for place in places.tolist()]

    def close(self) -> None:
        self._session.close()


class OpenShard:
    """A tar on disk. It closes when the last thread lets go of it."""

    _descriptor = -1

    def __init__(self, path: Path, file: StoredFile) -> None:
        self._path, self._file = path, file
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # A pipe must not hang us.
        self._check_size()

    def __del__(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def read(self, records: list[Record]) -> list[bytes]:
        images = []
        for record in records:
            data = os.pread(self._descriptor, record.end - record.start, record.start)
            if zlib.crc32(data) != record.crc32:
                self._check_size()
                raise altered(str(self._path), record)
            start = record.offset - record.start
            images.append(data[start : start + record.size])
        return images

    def _check_size(self) -> None:
        if (size := os.fstat(self._descriptor).st_size) != self._file.bytes:
            raise wrong_size(str(self._path), size, self._file)


class LocalStore:
    def __init__(self, root: Path) -> None:
        self._root = root

    def open(self, file: StoredFile, stop: Stop) -> BinaryIO:
        try:
            return (self._root / file.path).open("rb")
        except OSError as error:
            raise _unreadable(self._root / file.path, error) from None

    def checked_path(self, file: StoredFile) -> Path:
        path = self._root / file.path
        try:
            if not matches(path, file):
                raise damaged(str(path), "altered: its checksum is not the manifest's")
        except OSError as error:
            raise _unreadable(path, error) from None
        return path

    def session(self) -> "LocalSession":
        return LocalSession(self._root)


class LocalSession:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._open = lru_cache(OPEN_SHARDS)(lambda file: OpenShard(root / file.path, file))

    def prefetch(self, files: Sequence[StoredFile]) -> None:
        """They are at hand already."""

    def read(self, wanted: dict[StoredFile, list[Record]], awaited: Collection[StoredFile]) -> list[bytes]:
        images = []
        for file, records in wanted.items():
            try:
                images += self._open(file).read(records)
            except OSError as error:
                raise _unreadable(self._root / file.path, error) from None
        return images

    def close(self) -> None:
        self._open.cache_clear()


def matches(path: Path, file: StoredFile) -> bool:
    if path.stat().st_size != file.bytes:
        return False
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256


def altered(where: str, record: Record) -> DatasetError:
    return damaged(where, f"altered: sample {record.sample}, at byte {record.start:,}, fails its checksum")


def _unreadable(path: Path, error: OSError) -> DatasetError:
    return DatasetError(
        f"Cannot read {path} ({error.strerror}). Restore the file, or shard the images again."
    )
