"""Hugging Face image datasets: Parquet files that hold the images' bytes."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.groups import group_in
from tdma_scale.shards.sources.omissions import Omissions
from tdma_scale.shards.sources.samples import (
    TRAIN,
    Sample,
    Source,
    check_image_count,
    choose_split,
    split_in_name,
)
from tdma_scale.shards.sources.tables.headings import (
    NamedColumns,
    find_column,
    group_remarks,
    likely_label_columns,
    which_column,
)
from tdma_scale.shards.walking import is_litter

_ROWS_AT_ONCE = 64


class _Columns(NamedTuple):
    images: str
    labels: str
    groups: str | None
    unused: list[str]
    names: dict[str, str]  # of each label's number


def find_parquet(source: Path) -> list[Path]:
    """The source's Parquet files, if they hold images, as deep as the Hub's layouts put them."""
    if not source.is_dir():
        return [source] if source.suffix.lower() == ".parquet" else []
    for pattern in ("*.parquet", "*/*.parquet", "*/*/*.parquet"):
        files = sorted(
            f for f in source.glob(pattern) if not any(map(is_litter, f.relative_to(source).parts))
        )
        if files:
            with _opened(files[0]) as parquet:
                if _image_columns(parquet.schema_arrow):
                    return files
    return []


def read_parquet(
    source: Path,
    files: Sequence[Path],
    spool: BinaryIO,
    split: str | None,
    wanted: NamedColumns,
    group_pattern: re.Pattern[str] | None,
    omissions: Omissions,
) -> Source:
    root = source if source.is_dir() else source.parent
    files = [file for file in files if not omissions.exclude(str(file.relative_to(root)))]
    if not files:
        raise DatasetError(f"--exclude leaves none of the Parquet files in {source}. Leave out less.")
    splits = _by_split(root, files, split)
    rows = 0
    for members in splits.values():
        for file in members:
            with _opened(file) as parquet:
                rows += parquet.metadata.num_rows
    check_image_count(rows, source)

    found = Source({})
    for name, members in splits.items():
        samples, unlabelled = found.splits.setdefault(name, []), found.unusable.setdefault(name, {})
        for file in members:
            with _opened(file) as parquet:
                columns = _columns(parquet.schema_arrow, wanted, file)
                if found.number_names not in (None, columns.names):
                    raise DatasetError(
                        f"{file} numbers its classes differently from {files[0]}. Shard each alone."
                    )
                found.number_names = columns.names
                for row, (image, label, group) in enumerate(_rows(parquet, columns)):
                    origin = f"{file.relative_to(root)}#{row}"
                    path = (image.get("path") if isinstance(image, dict) else None) or origin
                    if omissions.exclude(origin, path):
                        continue
                    if label in (None, -1, "") or label != label:  # -1 is the Hub's mark for a hidden label
                        unlabelled[origin] = "no label"
                    else:
                        group = group_in(path, group_pattern) if group_pattern else _text(group)
                        samples.append(
                            _sample(origin, _text(label), image, root, spool)._replace(group=group)
                        )
        if unlabelled and not samples:
            if split is not None or name == TRAIN or len(splits) == 1:
                raise DatasetError(f"{members[0]} has no labelled images. Name another split with --split.")
            del found.splits[name], found.unusable[name]
            found.remarks.append(f"Left out the split {name!r}, which has no labels.")
    if wanted.group is None and group_pattern is None:
        found.remarks += group_remarks(columns.unused, source)
    return found


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as parquet:
            yield parquet
    except pyarrow.ArrowException as error:
        raise DatasetError(f"{file} is not a whole Parquet file ({error}). Download it again.") from error


def _by_split(root: Path, files: Sequence[Path], wanted: str | None) -> dict[str, list[Path]]:
    splits = defaultdict(list)
    for file in files:
        splits[split_in_name(str(file.relative_to(root))) or ""].append(file)
    if len(files) == 1 or set(splits) == {""}:
        splits = defaultdict(list, {wanted or next(iter(splits)) or TRAIN: list(files)})
    elif "" in splits and wanted is None:
        raise DatasetError(
            f"{splits[''][0]} is of no split that its name tells. Shard one split at a time with --split."
        )
    chosen = choose_split({name: members for name, members in splits.items() if name}, wanted, root)
    for members in chosen.values():
        if members[0].parent != members[-1].parent:
            raise DatasetError(
                f"{root} holds several datasets, in {members[0].parent} and {members[-1].parent}. "
                "Give one of them as the source."
            )
    return chosen


def _image_columns(schema: Any) -> list[str]:
    from pyarrow import types

    return [
        column.name
        for column in schema
        if types.is_binary(column.type)
        or types.is_large_binary(column.type)
        or (types.is_struct(column.type) and column.type.get_field_index("bytes") >= 0)
    ]


def _columns(schema: Any, wanted: NamedColumns, file: Path) -> _Columns:
    from pyarrow import types

    def one(found: Sequence[int | None], among: dict[int, str], holds: str, option: str) -> str:
        if len(found) != 1 or found[0] is None or found[0] not in among:
            raise which_column(file, holds, option, list(among.values()))
        return among.pop(found[0])

    headings, binary = schema.names, _image_columns(schema)
    if not binary:
        raise DatasetError(f"{file} has no column of image bytes. Save a table of paths as CSV.")
    pictures = {n: name for n, name in enumerate(headings) if name in binary}
    free = {
        n: name
        for n, name in enumerate(headings)
        if n not in pictures and not types.is_nested(schema[n].type)
    }
    usual = [n for n in pictures if pictures[n] == "image"] or list(pictures)
    images = one(
        [find_column(headings, wanted.path)] if wanted.path else usual, pictures, "images", "--path-column"
    )
    groups = (
        one([find_column(headings, wanted.group)], free, "groups", "--group-column") if wanted.group else None
    )
    others = {n: name for n, name in enumerate(headings) if name not in (*binary, groups)}
    meant = [find_column(headings, wanted.label)] if wanted.label else likely_label_columns(others)
    if len(meant) == 1 and meant[0] in others.keys() - free.keys():
        raise DatasetError(
            f"The column {headings[meant[0]]!r} of {file} holds several values a row, and an image "
            "has one label. Name a column of single labels with --label-column."
        )
    labels = one(meant if wanted.label else likely_label_columns(free), free, "labels", "--label-column")
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][labels]["names"]
    except (KeyError, TypeError, ValueError):
        names = []
    return _Columns(
        images, labels, groups, list(free.values()), {str(n): str(name) for n, name in enumerate(names)}
    )


def _rows(parquet: Any, columns: _Columns) -> Iterator[tuple[Any, Any, Any]]:
    names = [name for name in (columns.images, columns.labels, columns.groups) if name is not None]
    for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=names, use_threads=False):
        for row in batch.to_pylist():
            yield row[columns.images], row[columns.labels], row.get(columns.groups)


def _text(value: object) -> str:
    if value is None or value != value:
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _sample(origin: str, label: str, image: Any, root: Path, spool: BinaryIO) -> Sample:
    if not isinstance(image, dict):
        return Sample.spooled(origin, label, image or b"", spool)
    if image["bytes"] is None and image.get("path"):
        return Sample.of_file(origin, label, str(root / image["path"]))
    return Sample.spooled(origin, label, image["bytes"] or b"", spool)
