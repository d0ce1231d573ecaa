"""Adds splits to a dataset folder all at once or not at all, and never over anything else."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout

from tdma_scale.errors import DatasetError
from tdma_scale.files import PARTIAL_SUFFIX, flush_to_disk, write_text
from tdma_scale.shards.format.index import load_origins
from tdma_scale.shards.format.manifest import MANIFEST_NAME, ClassName, Manifest, Split

STAGING_NAME = f".sharding{PARTIAL_SUFFIX}"
_LOCK_NAME = "lock"
_JOURNAL_NAME = "moving.json"


class Staging:
    """A scratch folder inside the dataset's. Its files are moved out just before the manifest is."""

    def __init__(self, dataset: Path) -> None:
        self.dataset = dataset
        self.folder = dataset / STAGING_NAME
        self.existing = self._stored_manifest()

    def check_free(self, split: str, origins: set[str]) -> None:
        """Refuse early what `commit` would refuse. A split may be written again only as it already is."""
        stored = self.existing.splits.get(split)
        if stored is None:
            return
        index = self.dataset / stored.index.path
        if not index.is_file() or hashlib.sha256(index.read_bytes()).hexdigest() != stored.index.sha256:
            return  # Writing the split again will mend it.
        if set(load_origins(index).paths) != origins - stored.skipped.keys():
            raise self._taken(split)

    def commit(
        self, classes: list[ClassName], splits: Mapping[str, Split], label_numbers: dict[str, str]
    ) -> Manifest:
        """Move the new splits' files into place. `classes` must start with the dataset's own."""
        kept = {
            name: replace(
                split, class_counts=split.class_counts + [0] * (len(classes) - len(split.class_counts))
            )
            for name, split in self.existing.splits.items()
        }
        for name, split in splits.items():
            if kept.get(name, split) != split:
                raise self._taken(name)
        manifest = Manifest(classes, kept | dict(splits), label_numbers)

        staged = {file.name for file in self.folder.iterdir()}
        moving = sorted(_files(splits) & staged)
        rewritten = _files({name: split for name, split in splits.items() if name in kept})
        for name in sorted(set(moving) - rewritten):
            if os.path.lexists(self.dataset / name):
                raise DatasetError(
                    f"{self.dataset / name} is in the way, and it is left alone. "
                    "Move it, or write to another folder."
                )
        write_text(self.folder / MANIFEST_NAME, manifest.to_json())
        write_text(self.folder / _JOURNAL_NAME, json.dumps(moving))
        for name in moving:
            flush_to_disk(self.folder / name)
            (self.folder / name).replace(self.dataset / name)
        flush_to_disk(self.dataset)
        (self.folder / MANIFEST_NAME).replace(self.dataset / MANIFEST_NAME)
        flush_to_disk(self.dataset)
        return manifest

    def clear(self) -> None:
        """Remove what an unfinished run left, including files that it moved out but never listed."""
        journal = self.folder / _JOURNAL_NAME
        if journal.exists():
            unlisted = set(json.loads(journal.read_bytes())) - _files(self._stored_manifest().splits)
            for file in self.dataset.iterdir():
                if file.name in unlisted and not (self.folder / file.name).exists():
                    file.unlink()
            journal.unlink()
        for file in self.folder.iterdir():
            if file.name != _LOCK_NAME:
                file.unlink()

    def _stored_manifest(self) -> Manifest:
        path = self.dataset / MANIFEST_NAME
        if not os.path.lexists(path):
            return Manifest([], {})
        try:
            return Manifest.from_json(path.read_bytes(), str(path))
        except DatasetError as error:
            raise DatasetError(f"{error} That file is left alone, so write to another folder.") from error

    def _taken(self, split: str) -> DatasetError:
        return DatasetError(
            f"{self.dataset} already has a split {split!r}, made from other images or options, and it is "
            "left alone. Write to another folder, name another split with --split, or delete the dataset."
        )


@contextmanager
def staging(dataset: Path) -> Iterator[Staging]:
    if dataset.exists() and not dataset.is_dir():
        raise DatasetError(f"{dataset} is a file. A dataset is a folder: give another path.")
    created = [folder for folder in (dataset, *dataset.parents) if not folder.exists()]
    folder = dataset / STAGING_NAME
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / _LOCK_NAME).acquire(blocking=False)
    except Timeout:
        raise DatasetError(f"Another process is writing to {dataset}. Wait until it has finished.") from None
    try:
        with held:
            stage = Staging(dataset)
            stage.clear()
            try:
                yield stage
            finally:
                stage.clear()
    finally:
        (folder / _LOCK_NAME).unlink(missing_ok=True)
        for made in (folder, *created):
            with suppress(OSError):  # It goes only if it is empty.
                made.rmdir()


def _files(splits: Mapping[str, Split]) -> set[str]:
    return {file.path for split in splits.values() for file in (split.index, *split.shards)}
