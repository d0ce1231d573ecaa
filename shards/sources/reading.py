"""Tells what kind of source a path is, and reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.images import IMAGE_SUFFIXES
from tdma_scale.shards.sources.cifar import is_cifar, read_cifar
from tdma_scale.shards.sources.folders import read_folders
from tdma_scale.shards.sources.parquet import find_parquet, read_parquet
from tdma_scale.shards.sources.samples import Source
from tdma_scale.shards.sources.table import read_table


@dataclass(frozen=True)
class SourceOptions:
    """What the user says about a source."""

    split: str | None = None
    list_file: Path | None = None
    path_column: str | None = None
    label_column: str | None = None


def read_source(
    source: Path,
    spool: BinaryIO,
    options: SourceOptions,
    imbalance_factor: float | None = None,
    seed: int = 0,
) -> Source:
    split, list_file = options.split, options.list_file
    path_column, label_column = options.path_column, options.label_column
    if list_file is not None:
        if not source.is_dir():
            raise DatasetError(f"With --list, the source is the folder of the images. {source} is a file.")
        return read_table(list_file, source, split, path_column, label_column)
    if is_cifar(source):
        return read_cifar(source, spool, split, imbalance_factor, seed)
    if files := find_parquet(source):
        return read_parquet(source, files, spool, split, path_column, label_column)
    if source.is_dir():
        if path_column or label_column:
            raise UserError(f"{source} is a folder and has no columns. Name the table with --list.")
        return read_folders(source, split)
    if source.name.lower().endswith((".zip", ".7z", ".rar", *IMAGE_SUFFIXES)):
        raise DatasetError(
            f"{source} is not a source. Give a folder that has a folder of images for each class."
        )
    return read_table(source, source.parent, split, path_column, label_column)
