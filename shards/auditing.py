"""Checks of a finished dataset: identical images where they mislead, and damaged files."""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from tdma_scale.errors import DatasetError
from tdma_scale.shards.dataset import Dataset
from tdma_scale.shards.format.manifest import Manifest, StoredFile
from tdma_scale.shards.workers import usable_cores

_BLOCK = 1 << 20


@dataclass(frozen=True)
class Copy:
    split: str
    path: str
    label: str  # the class's id


@dataclass(frozen=True)
class Duplicates:
    """Groups of identical source files."""

    across_labels: list[list[Copy]]  # at least one of the labels is wrong
    across_splits: list[list[Copy]]  # the score on the later split is too good


def find_duplicates(dataset: Dataset) -> Duplicates:
    names = list(dataset.manifest.splits)
    origins = [dataset.origins(name) for name in names]
    starts = np.cumsum([0, *(len(origin.digests) for origin in origins)])
    digests = np.concatenate([origin.digests for origin in origins])
    order = np.argsort(digests, kind="stable")
    digests = digests[order]
    labels = np.concatenate([dataset.index(name).label for name in names])[order]
    splits = np.searchsorted(starts, order, side="right") - 1

    def copy(row: int) -> Copy:
        split = splits[row]
        path = origins[split].paths[order[row] - starts[split]]
        return Copy(names[split], path, dataset.manifest.classes[labels[row]].id)

    found = []
    for column in (labels, splits):
        mixed = np.unique(digests[1:][(digests[1:] == digests[:-1]) & (column[1:] != column[:-1])])
        bounds = zip(np.searchsorted(digests, mixed), np.searchsorted(digests, mixed, "right"), strict=True)
        groups = [[copy(row) for row in range(first, last)] for first, last in bounds]
        found.append(sorted(groups, key=lambda group: group[0].path))
    return Duplicates(*found)


def stored_files(manifest: Manifest) -> list[StoredFile]:
    return [file for split in manifest.splits.values() for file in (split.index, *split.shards)]


def check_files(dataset: Dataset) -> Iterator[tuple[StoredFile, str | None]]:
    """Read every file from its source, and yield it with what is wrong with it, if anything."""
    files = stored_files(dataset.manifest)
    pool = ThreadPoolExecutor(usable_cores())
    try:
        yield from zip(files, pool.map(partial(_fault, dataset), files), strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def check_counts(dataset: Dataset) -> dict[str, str]:
    """The manifest has no checksum of its own, so compare it with the indexes, which have."""
    classes = len(dataset.manifest.classes)
    return {
        name: "the manifest's class counts are not those of the split's index"
        for name, split in dataset.manifest.splits.items()
        if np.bincount(dataset.index(name).label, minlength=classes).tolist() != split.class_counts
    }


def _fault(dataset: Dataset, file: StoredFile) -> str | None:
    sha256, size = hashlib.sha256(), 0
    try:
        with dataset.open_file(file) as stream:
            while size <= file.bytes and (block := stream.read(_BLOCK)):
                sha256.update(block)
                size += len(block)
    except (DatasetError, OSError) as error:
        return str(error)
    if size < file.bytes:
        return f"cut short: it has {size:,} bytes of {file.bytes:,}"
    return None if sha256.hexdigest() == file.sha256 else "altered: its checksum is not the manifest's"
