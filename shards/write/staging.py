"""Adds splits to a dataset folder all at once or not at all, and never over anything else."""

import errno
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.files import PARTIAL_SUFFIX, flush_to_disk, write_text
from tdma_scale.shards.format.index import load_labels, load_origins
from tdma_scale.shards.format.manifest import MANIFEST_NAME, ClassName, Manifest, Split, StoredFile
from tdma_scale.shards.read.location import check_local
from tdma_scale.shards.write.checking import Rendering

STAGING_NAME = f".sharding{PARTIAL_SUFFIX}"
_LOCK_NAME = "tdma_scale.lock"  # which also shows that the folder is ours
_JOURNAL_NAME = "moving.json"
_SCRATCH = re.compile(
    r"spool(-\d+)?|.+-\d{6,}\.tar|.+\.index\.safetensors|\.?(manifest|moving)\.json(\.\w+\.partial)?"
)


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
        if not self._is_intact(stored.index):
            return  # Writing the split again will mend it.
        if set(load_origins(index).paths) != origins - stored.skipped.keys():
            raise self._taken(split)

    def commit(
        self,
        classes: list[ClassName],
        splits: Mapping[str, Split],
        label_numbers: dict[str, str],
        rendering: Rendering,
    ) -> Manifest:
        """Move the new splits' files into place. `classes` must start with the dataset's own."""
        kept = {
            name: replace(
                split, class_counts=split.class_counts + [0] * (len(classes) - len(split.class_counts))
            )
            for name, split in self.existing.splits.items()
        }
        splits = {
            name: self._written_again(name, kept[name], split) if name in kept else split
            for name, split in splits.items()
        }
        window_open = self.existing.window_open and rendering.ask_for_window
        manifest = Manifest(classes, kept | splits, label_numbers, rendering.window, window_open)

        staged = {file.name for file in self.folder.iterdir()}
        moving = {name: file for name, file in _files(splits).items() if name in staged}
        rewritten = _files({name: split for name, split in splits.items() if name in kept})
        for name in sorted(moving.keys() - rewritten.keys()):
            if os.path.lexists(self.dataset / name):
                raise _in_the_way(self.dataset / name)
        write_text(self.folder / MANIFEST_NAME, manifest.to_json())
        write_text(self.folder / _JOURNAL_NAME, json.dumps([asdict(file) for file in moving.values()]))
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
            listed = _files(self._stored_manifest().splits)
            for file in (StoredFile(**entry) for entry in json.loads(journal.read_bytes())):
                moved = file.path not in listed and not (self.folder / file.path).exists()
                if moved and Path(file.path).name == file.path and self._is_intact(file):
                    (self.dataset / file.path).unlink()
            journal.unlink()
        for path in self.folder.iterdir():
            if _SCRATCH.fullmatch(path.name):
                path.unlink()

    def _written_again(self, name: str, stored: Split, new: Split) -> Split:
        """The same images under the same labels. The stored index stays, unless the groups have changed."""
        if replace(new, index=stored.index) != stored:
            raise self._taken(name)
        if new == stored or not self._is_intact(stored.index):
            return new
        before, now = self.dataset / stored.index.path, self.folder / new.index.path
        if not np.array_equal(load_labels(before), load_labels(now)):
            raise self._taken(name)
        if not np.array_equal(load_origins(before).groups, load_origins(now).groups):
            return new
        now.unlink()
        return stored

    def _is_intact(self, file: StoredFile) -> bool:
        path = self.dataset / file.path
        if not path.is_file():
            return False
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256

    def _stored_manifest(self) -> Manifest:
        path = self.dataset / MANIFEST_NAME
        if not os.path.lexists(path):
            return Manifest([], {}, window_open=True)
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
def writing_in(folder: Path) -> Iterator[None]:
    """Name the folder when its disk is full, which a failed write does not."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"Could not write in {folder}: {error.strerror}. Make room there, or use another disk."
        ) from error


@contextmanager
def staging(dataset: Path) -> Iterator[Staging]:
    check_local(dataset, "The dataset's folder")
    if dataset.exists() and not dataset.is_dir():
        raise DatasetError(f"{dataset} is a file. A dataset is a folder: give another path.")
    with writing_in(dataset), _scratch_folder(dataset):
        stage = Staging(dataset)
        stage.clear()
        try:
            yield stage
        finally:
            stage.clear()


@contextmanager
def _scratch_folder(dataset: Path) -> Iterator[None]:
    created = [folder for folder in (dataset, *dataset.parents) if not folder.exists()]
    folder = dataset / STAGING_NAME
    if os.path.lexists(folder) and (
        folder.is_symlink()
        or not folder.is_dir()
        or (any(folder.iterdir()) and not (folder / _LOCK_NAME).exists())
    ):
        raise _in_the_way(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / _LOCK_NAME).acquire(blocking=False)
    except Timeout:
        raise DatasetError(f"Another process is writing to {dataset}. Wait until it has finished.") from None
    try:
        with held:
            yield
    finally:
        (folder / _LOCK_NAME).unlink(missing_ok=True)
        for made in (folder, *created):
            with suppress(OSError):  # It goes only if it is empty.
                made.rmdir()


def _in_the_way(path: Path) -> DatasetError:
    return DatasetError(f"{path} is in the way, and it is left alone. Move it, or write to another folder.")


def _files(splits: Mapping[str, Split]) -> dict[str, StoredFile]:
    return {file.path: file for split in splits.values() for file in (split.index, *split.shards)}
