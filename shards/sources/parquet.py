"""Hugging Face image datasets: Parquet files that hold the images' bytes."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.rows import choose_label_column
from tdma_scale.shards.sources.samples import (
    TRAIN,
    Sample,
    Source,
    check_image_count,
    choose_split,
    split_in_name,
)
from tdma_scale.shards.walking import is_litter

_ROWS_AT_ONCE = 64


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
    image_column: str | None,
    label_column: str | None,
) -> Source:
    root = source if source.is_dir() else source.parent
    splits = _by_split(root, files, split)
    rows = 0
    for members in splits.values():
        for file in members:
            with _opened(file) as parquet:
                rows += parquet.metadata.num_rows
    check_image_count(rows, source)

    found = Source({})
    number_names: dict[str, str] | None = None
    for name, members in splits.items():
        samples, unlabelled = found.splits.setdefault(name, []), found.unusable.setdefault(name, {})
        for file in members:
            with _opened(file) as parquet:
                images, labels, names = _columns(parquet.schema_arrow, image_column, label_column, file)
                if number_names not in (None, names):
                    raise DatasetError(
                        f"{file} numbers its classes differently from {files[0]}. Shard each alone."
                    )
                number_names = names
                for row, (image, label) in enumerate(_rows(parquet, images, labels)):
                    origin = f"{file.relative_to(root)}#{row}"
                    if label in (None, -1, "") or label != label:  # -1 is the Hub's mark for a hidden label
                        unlabelled[origin] = "no label"
                    else:
                        samples.append(_sample(origin, _label_text(label), image, root, spool))
        if not samples:
            raise DatasetError(f"{members[0]} has no labelled images. Name another split with --split.")
    found.number_names = number_names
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


def _columns(
    schema: Any, image_column: str | None, label_column: str | None, file: Path
) -> tuple[str, str, dict[str, str]]:
    """The columns of images and of labels, and the name of each label's number."""
    from pyarrow import types

    candidates = _image_columns(schema)
    images = [name for name in candidates if name == (image_column or "image")]
    if not (images or (len(candidates) == 1 and image_column is None)):
        raise DatasetError(
            f"Which column of {file} holds the images? Name one with --path-column: {', '.join(candidates)}."
            if candidates
            else f"{file} has no column of image bytes. Save a table of paths as CSV."
        )
    plain = [
        column.name for column in schema if column.name not in candidates and not types.is_nested(column.type)
    ]
    labels = choose_label_column(plain, label_column, file)
    try:
        names = json.loads(schema.metadata[b"huggingface"])["info"]["features"][labels]["names"]
    except (KeyError, TypeError, ValueError):
        names = []
    return (images or candidates)[0], labels, {str(number): str(name) for number, name in enumerate(names)}


def _rows(parquet: Any, images: str, labels: str) -> Iterator[tuple[Any, Any]]:
    for batch in parquet.iter_batches(_ROWS_AT_ONCE, columns=[images, labels], use_threads=False):
        yield from zip(batch[images].to_pylist(), batch[labels].to_pylist(), strict=True)


def _label_text(label: object) -> str:
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def _sample(origin: str, label: str, image: Any, root: Path, spool: BinaryIO) -> Sample:
    if not isinstance(image, dict):
        return Sample.spooled(origin, label, image or b"", spool)
    if image["bytes"] is None and image.get("path"):
        return Sample.of_file(origin, label, str(root / image["path"]))
    return Sample.spooled(origin, label, image["bytes"] or b"", spool)
