"""Checks of a finished dataset: copies where they mislead, and damaged files."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.dataset import Dataset
from tdma_scale.shards.format.manifest import Manifest, StoredFile
from tdma_scale.shards.images import quiet_decoders
from tdma_scale.shards.near_copies import FINGERPRINT, Fingerprints, Numbers, clusters
from tdma_scale.shards.read.remote.waiting import Stop
from tdma_scale.shards.workers import usable_cores
from tdma_scale.shards.write.checking import Rendering, check_image

if TYPE_CHECKING:
    from rich.progress import Progress

MOST_FETCHED = 1_000_000_000  # bytes of images that are downloaded to look for near-copies
_BATCH = 64  # images
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Copy:
    split: str
    path: str
    label: str  # the class's id
    sample: int = field(default=0, compare=False)  # its row in the split


@dataclass(frozen=True)
class Duplicates:
    """Sets of copies that mislead."""

    across_labels: list[list[Copy]]  # at least one of the labels is wrong
    across_splits: list[list[Copy]]  # the score on the later split is too good


@dataclass(frozen=True)
class Findings:
    copies: Duplicates  # identical files and near-copies
    identical: Duplicates
    identical_only: str | None  # why near-copies were not looked for


def find_duplicates(
    dataset: Dataset, progress: "Progress | None" = None, stored_only: bool = False
) -> Findings:
    """`stored_only` reads no image, and so finds only identical files where an index has no fingerprints."""
    names = list(dataset.manifest.splits)
    origins = [dataset.origins(name) for name in names]
    paths = [path for origin in origins for path in origin.paths]
    digests = np.concatenate([origin.digests for origin in origins])
    labels = np.concatenate([dataset.index(name).label for name in names])
    splits = np.repeat(np.arange(len(names)), [len(origin.paths) for origin in origins])

    def copy(row: int) -> Copy:
        sample = int(row - splits.searchsorted(splits[row]))
        return Copy(names[splits[row]], paths[row], dataset.manifest.classes[labels[row]].id, sample)

    def misleading(numbers: Numbers) -> Duplicates:
        order = numbers.argsort(kind="stable")
        ordered, found = numbers[order], []
        for column in (labels[order], splits[order]):
            mixed = np.unique(ordered[1:][(ordered[1:] == ordered[:-1]) & (column[1:] != column[:-1])])
            bounds = zip(ordered.searchsorted(mixed), ordered.searchsorted(mixed, "right"), strict=True)
            sets = [[copy(row) for row in order[first:last]] for first, last in bounds]
            found.append(sorted(sets, key=lambda copies: copies[0].path))
        return Duplicates(*found)

    identical = misleading(clusters(digests))
    stored = dict(zip(names, (origin.fingerprints for origin in origins), strict=True))
    unread = [dataset.manifest.splits[name] for name in names if stored[name] is None]
    if stored_only and unread:
        return Findings(identical, identical, "the index has no fingerprints.")
    if "://" in dataset.name and sum(tar.bytes for split in unread for tar in split.shards) > MOST_FETCHED:
        return Findings(identical, identical, "they are too many to download. Inspect a local copy.")
    try:
        fingerprints = [
            _fingerprints(dataset, name, progress) if known is None else known
            for name, known in stored.items()
        ]
    except (UserError, OSError) as error:
        return Findings(identical, identical, str(error))
    return Findings(misleading(clusters(digests, np.concatenate(fingerprints))), identical, None)


@quiet_decoders()
def _fingerprints(dataset: Dataset, split: str, progress: "Progress | None") -> Fingerprints:
    """From the images, for a split whose index has none."""
    count, reader, found = len(dataset.index(split)), dataset.reader(split), bytearray()
    check = partial(check_image, rendering=Rendering(window=dataset.manifest.window))
    task = progress.add_task(f"Reading {split}", total=count) if progress is not None else None
    with ThreadPoolExecutor(usable_cores()) as pool:
        for first in range(0, count, _BATCH):
            files = reader.read(np.arange(first, min(first + _BATCH, count)))
            found += b"".join(image.fingerprint for image in pool.map(check, files))
            if progress is not None and task is not None:
                progress.advance(task, len(files))
    return np.frombuffer(found, FINGERPRINT)


def stored_files(manifest: Manifest) -> list[StoredFile]:
    return [file for split in manifest.splits.values() for file in (split.index, *split.shards)]


def check_files(dataset: Dataset) -> Iterator[tuple[StoredFile, str | None]]:
    """Read every file from its source, and yield it with what is wrong with it, if anything."""
    files = stored_files(dataset.manifest)
    pool, stop = ThreadPoolExecutor(usable_cores()), Stop()
    try:
        yield from zip(files, pool.map(partial(_fault, dataset, stop), files), strict=True)
    finally:
        stop.set()  # frees the workers that wait for a server
        pool.shutdown(cancel_futures=True)


def _fault(dataset: Dataset, stop: Stop, file: StoredFile) -> str | None:
    sha256, size = hashlib.sha256(), 0
    try:
        with dataset.open_file(file, stop) as stream:
            while size <= file.bytes and (block := stream.read(_BLOCK)):
                sha256.update(block)
                size += len(block)
    except (DatasetError, OSError) as error:
        return str(error)
    if size < file.bytes:
        return f"cut short: it has {size:,} bytes of {file.bytes:,}"
    return None if sha256.hexdigest() == file.sha256 else "altered: its checksum is not the manifest's"
