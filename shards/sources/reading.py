"""Tells what kind of source a path is, and reads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.images import IMAGE_SUFFIXES
from tdma_scale.shards.sources.cifar import is_cifar, read_cifar
from tdma_scale.shards.sources.folders.labelling import list_images, read_folders
from tdma_scale.shards.sources.folders.names import sure_splits
from tdma_scale.shards.sources.folders.splits import NoClassFolders
from tdma_scale.shards.sources.groups import compile_group_pattern, describe_groups, group_in, suggest_groups
from tdma_scale.shards.sources.masks import refuse_masks
from tdma_scale.shards.sources.omissions import Omissions
from tdma_scale.shards.sources.parquet import find_parquet, read_parquet
from tdma_scale.shards.sources.samples import TRAIN, Sample, Source, choose_split
from tdma_scale.shards.sources.tables.headings import NamedColumns
from tdma_scale.shards.sources.tables.labels import refuse_several_labels
from tdma_scale.shards.sources.tables.table import SPLIT_TABLES, read_table
from tdma_scale.shards.walking import is_litter


@dataclass(frozen=True)
class SourceOptions:
    """What the user says about a source."""

    split: str | None = None
    list_file: Path | None = None
    path_column: str | None = None
    label_column: str | None = None
    class_level: str | int | None = None
    exclude: Sequence[str] = ()
    drop_labels: Sequence[str] = ()
    group_column: str | None = None
    group_pattern: str | None = None
    keep_masks: bool = False
    whole_labels: bool = False

    def __post_init__(self) -> None:
        if self.group_column is not None and self.group_pattern is not None:
            raise UserError("--group-column and --group-pattern both name the groups. Give one of them.")
        if isinstance(self.exclude, str) or isinstance(self.drop_labels, str):
            raise UserError("`exclude` and `drop_labels` are lists. Put a single one in brackets.")

    @property
    def columns(self) -> NamedColumns:
        return NamedColumns(self.path_column, self.label_column, self.group_column)


def read_source(
    source: Path,
    spool: BinaryIO,
    options: SourceOptions,
    imbalance_factor: float | None = None,
    seed: int = 0,
) -> Source:
    pattern = None if options.group_pattern is None else compile_group_pattern(options.group_pattern)
    omissions = Omissions(source if source.is_dir() else source.parent, options.exclude, options.drop_labels)
    kind, parquet = _kind(source, options)
    if kind == "CIFAR":
        found = read_cifar(source, spool, options.split, imbalance_factor, seed, omissions)
    elif kind == "Parquet":
        found = read_parquet(source, parquet, spool, options.split, options.columns, pattern, omissions)
    elif kind == "folder":
        found = _read_folder(source, options, omissions)
    else:
        table, root = (options.list_file, source) if options.list_file else (source, source.parent)
        found = read_table(table, root, options.split, options.columns, options.whole_labels, omissions)
    omissions.apply(found)

    if found.number_names is not None and not options.whole_labels:  # Folders' names are never lists.
        refuse_several_labels(found)
    if kind in ("folder", "table") and not options.keep_masks:
        refuse_masks([sample for samples in found.splits.values() for sample in samples])
    if pattern is not None:
        if kind != "Parquet":  # which has matched the paths that it stores
            for name, samples in found.splits.items():
                found.splits[name] = [one._replace(group=group_in(one.origin, pattern)) for one in samples]
        found.remarks += describe_groups(found, "--group-pattern")
    elif options.group_column is not None:
        found.remarks += describe_groups(found, "--group-column")
    elif kind in ("folder", "table"):
        found.remarks += suggest_groups(found)
    return found


def _kind(source: Path, options: SourceOptions) -> tuple[str, list[Path]]:
    """The kind of source, and its Parquet files."""
    kind, files = "table", []
    if options.list_file is not None:
        if not source.is_dir():
            raise DatasetError(f"With --list, the source is the folder of the images. {source} is a file.")
    elif is_cifar(source):
        kind = "CIFAR"
        if any(options.columns):
            raise UserError(f"{source} has no columns to name.")
    elif files := find_parquet(source):
        kind = "Parquet"
    elif source.is_dir():
        kind = "folder"
    elif source.name.lower().endswith((".zip", ".7z", ".rar", *IMAGE_SUFFIXES)):
        raise DatasetError(
            f"{source} is not a source. Give a folder that has a folder of images for each class."
        )
    if kind != "folder" and options.class_level is not None:
        raise UserError(
            "--class-level chooses among folders, and this source has labels of its own. Leave it out."
        )
    return kind, files


def _read_folder(root: Path, options: SourceOptions, omissions: Omissions) -> Source:
    if any(options.columns):
        if found := _read_split_tables(root, options, omissions):
            return found
        raise UserError(f"{root} is a folder and has no columns. Name the table with --list.")
    origins = list_images(root, omissions)
    try:
        return read_folders(root, origins, options.split, options.class_level, omissions)
    except DatasetError as error:
        if isinstance(error, NoClassFolders) and (found := _read_split_tables(root, options, omissions)):
            return found
        if not options.keep_masks:  # Their folders may be all that is wrong with the structure.
            refuse_masks([Sample(origin, "", f"{root}/{origin}", 0) for origin in origins])
        if not isinstance(error, NoClassFolders):
            raise
        tables = [file for file in sorted(root.glob("*.[ct]sv")) if not is_litter(file.name)]
        table = max(tables, key=lambda file: "train" in file.name.lower(), default="TABLE")
        raise DatasetError(
            f"{error}\nSort the images into one folder for each class, "
            f"or give their labels with --list {table}."
        ) from None


def _read_split_tables(root: Path, options: SourceOptions, omissions: Omissions) -> Source | None:
    """A folder whose labels are in a table with a usual name, at its top or in each split's folder."""
    splits = sure_splits(sorted(folder.name for folder in root.iterdir() if folder.is_dir()))
    tables = {
        folder: root / folder / name
        for folder in ("", *splits)
        for name in SPLIT_TABLES
        if (root / folder / name).is_file()
    }
    how = options.columns, options.whole_labels, omissions
    if "" in tables:
        found = read_table(tables[""], root, options.split, *how)
        found.remarks.append(f"Read the labels from {tables['']}.")
        return found
    by_split = {splits[folder]: folder for folder in tables}
    if TRAIN not in by_split or len(by_split) < len(tables):
        return None
    found = Source({}, {})
    for name, folder in choose_split(by_split, options.split, root).items():
        part = read_table(tables[folder], root, name, *how)
        found.splits[name] = [s._replace(origin=s.file.removeprefix(f"{root}/")) for s in part.splits[name]]
        found.unusable |= part.unusable
        found.remarks += [f"Read the labels of {name!r} from {tables[folder]}.", *part.remarks]
    found.remarks += [
        f"Left out {folder}/, which has no labels." for folder in splits if folder not in tables
    ]
    return found
