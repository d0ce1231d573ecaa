"""A sharded dataset, in a folder or behind a URL."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.format.index import Index, Origins, load_index, load_origins
from tdma_scale.shards.format.manifest import MANIFEST_NAME, Manifest, StoredFile
from tdma_scale.shards.read.location import check_location, local_folder
from tdma_scale.shards.read.reader import LocalStore, Reader
from tdma_scale.shards.read.remote.cache import Cache
from tdma_scale.shards.read.remote.client import Remote
from tdma_scale.shards.read.remote.store import RemoteStore
from tdma_scale.shards.read.remote.waiting import Stop

# More shards than this mix no better, and the first step waits for all of them.
MAX_WINDOW = 32


class Dataset:
    def __init__(self, name: str, manifest: Manifest, store: LocalStore | RemoteStore) -> None:
        self.name = name  # the root, without credentials
        self.manifest = manifest
        self._store = store
        self._indexes: dict[str, Index] = {}
        self._readers: dict[str, Reader] = {}

    def index(self, split: str) -> Index:
        if split not in self._indexes:
            path = self._store.checked_path(self.manifest.split(split).index)
            self._indexes[split] = load_index(path, self.manifest, split, self.name)
        return self._indexes[split]

    def origins(self, split: str) -> Origins:
        return load_origins(self._store.checked_path(self.manifest.split(split).index))

    def open_file(self, file: StoredFile, stop: Stop | None = None) -> BinaryIO:
        """The file as it is at the source, past any cache. Setting `stop` ends a read in another thread."""
        return self._store.open(file, stop or Stop())

    def read(self, split: str, sample: int) -> bytes:
        """One image file's bytes."""
        if split not in self._readers:
            self._readers[split] = self.reader(split)
        return self._readers[split].read(np.array([sample]))[0]

    def reader(self, split: str) -> Reader:
        return Reader(self.index(split), self.manifest.split(split).shards, self._store.session())

    def window(self, split: str) -> int | None:
        """How many of the split's shards a node can mix at a time. None if all: it is local, or fits."""
        if isinstance(self._store, LocalStore):
            return None
        sizes = [shard.bytes for shard in self.manifest.split(split).shards]
        indexes = sum(stored.index.bytes for stored in self.manifest.splits.values())
        room = self._store.cache.size - indexes
        if sum(sizes) <= room:
            return None
        # Half of the room is for the window being read, and half for the one arriving.
        if room < 2 * max(sizes):
            raise UserError(
                f"A cache of {self._store.cache.size:,} bytes is too small for {self.name}. Raise cache_size "
                f"to at least {indexes + min(sum(sizes), 2 * max(sizes)):,}, or write smaller shards."
            )
        return min(room // (2 * max(sizes)), MAX_WINDOW)


def open_dataset(
    root: str | Path,
    *,
    cache_dir: str | None = None,
    cache_size: int | None = None,
    storage_options: dict[str, Any] | None = None,
) -> Dataset:
    """Open a folder or an fsspec URL. The other arguments matter only for a URL; `cache_size` is in bytes."""
    location = str(root)
    check_location(location)
    if (path := local_folder(location)) is None:
        remote = Remote(location, storage_options)
        manifest = Manifest.from_json(remote.manifest(), remote.where(MANIFEST_NAME))
        indexes = [split.index for split in manifest.splits.values()]
        return Dataset(remote.name, manifest, RemoteStore(remote, Cache(cache_dir, cache_size), indexes))
    folder = Path(path)
    if not (folder / MANIFEST_NAME).is_file():
        fault = f"it has no {MANIFEST_NAME}" if folder.exists() else "there is no such folder"
        raise DatasetError(
            f"{folder} is not a dataset: {fault}. Make one with `tdma-scale shard SOURCE DATASET`."
        )
    manifest = Manifest.from_json((folder / MANIFEST_NAME).read_bytes(), str(folder / MANIFEST_NAME))
    return Dataset(str(folder), manifest, LocalStore(folder.absolute()))
