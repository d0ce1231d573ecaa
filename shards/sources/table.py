"""Images named by a label table or a `path label` list."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.rows import Row, read_rows
from tdma_scale.shards.sources.samples import (
    TRAIN,
    Sample,
    Source,
    check_split_name,
    choose_split,
    split_in_name,
    usual_split,
    within_limit,
)
from tdma_scale.shards.walking import walk_images


def read_table(
    table: Path, root: Path, split: str | None, path_column: str | None, label_column: str | None
) -> Source:
    """Read `table`, whose paths start from `root` or else from its own folder."""
    folders = [f"{root}/", f"{table.parent}/"]

    def is_file(path: str) -> bool:
        return any(_find(folder, path) for folder in folders)

    rows = [
        row._replace(path=row.path.replace("\\", "/").removeprefix("./"))
        for row in within_limit(read_rows(table, is_file, path_column, label_column), table)
    ]
    # pandas writes whole numbers as 1.0 once their column has had a gap.
    if all(re.fullmatch(r"(\d+([.,]00?)?)?", label) for label in {row.label for row in rows}):
        rows = [row._replace(label=re.sub(r"[.,].*", "", row.label)) for row in rows]

    source = Source({}, _folder_names(rows))
    for name, members in _by_split(rows, split, table).items():
        problems = {
            row.path
            or f"line {row.line}": f"no {'label' if row.path else 'path'} on line {row.line} of {table}"
            for row in members
            if not (row.path and row.label)
        }
        members = [row for row in members if row.path and row.label]
        if not members:
            raise DatasetError(
                f"{table} gives no image of {name!r} a label. Name another split with --split."
            )
        files = _locate([row.path for row in members], folders, table)
        _check_one_label(members, files, table)
        source.splits[name] = [
            Sample.of_file(row.path, row.label, file) for row, file in zip(members, files, strict=True)
        ]
        source.unusable[name] = problems
    return source


def _by_split(rows: list[Row], wanted: str | None, table: Path) -> dict[str, list[Row]]:
    if not rows:
        raise DatasetError(f"{table} lists no images.")
    if rows[0].split is None:
        return {wanted or split_in_name(table.name) or TRAIN: rows}
    splits = defaultdict(list)
    for row in rows:
        if not row.split:
            raise DatasetError(f"{table}, line {row.line}, has no split. Write train, val or test there.")
        splits[usual_split(row.split) or row.split].append(row)
    if wanted is None and not any(map(usual_split, splits)):
        raise DatasetError(
            f"The split column of {table} holds {next(iter(splits))!r}, and never train, val or test. "
            "Choose one of its values with --split, or rename the column if it does not hold splits."
        )
    chosen = choose_split(splits, wanted, table)
    for name in chosen:
        check_split_name(name)
    return chosen


def _folder_names(rows: Iterable[Row]) -> dict[str, str]:
    """The folder of each label, where labels are numbers and each has a folder to itself."""
    pairs = {(row.label, _class_folder(row.path)) for row in rows if row.label}
    names = dict(pairs)
    one_to_one = len(pairs) == len(names) == len(set(names.values())) > 1
    return names if one_to_one and all(label.isdecimal() and name for label, name in pairs) else {}


def _class_folder(path: str) -> str:
    folder = path.rpartition("/")[0]
    # Places files a class under its initial, and some in two parts: c/church/outdoor.
    if places := re.search(r"(?:^|/)([a-z])/(\1[^/]*(?:/[^/]+)?)$", folder):
        return places[2].replace("/", "_")
    return folder.rpartition("/")[2]


def _check_one_label(rows: Sequence[Row], files: Sequence[str], table: Path) -> None:
    seen: dict[str, Row] = {}
    for row, file in zip(rows, files, strict=True):
        earlier = seen.setdefault(file, row)
        if earlier.label != row.label:
            raise DatasetError(
                f"{table} labels {file} {earlier.label!r} on line {earlier.line} and {row.label!r} on line "
                f"{row.line}. An image has one class: remove one of the rows."
            )


def _find(folder: str, path: str) -> str | None:
    """The file, under whichever way of storing accents its name uses."""
    forms = [path] if path.isascii() else [path, _nfc(path), unicodedata.normalize("NFD", path)]
    return next(filter(os.path.isfile, (_joined(folder, form) for form in forms)), None)


def _joined(folder: str, path: str) -> str:
    return path if path.startswith("/") else folder + path


def _nfc(path: str) -> str:
    return unicodedata.normalize("NFC", path)


def _locate(paths: Sequence[str], folders: Sequence[str], table: Path) -> list[str]:
    """Where the files are. One rule serves the whole list, so that no namesake stands in for a lost file."""
    for folder in folders:
        if any(_find(folder, path) for path in paths):
            return [(not path.isascii() and _find(folder, path)) or _joined(folder, path) for path in paths]
    return _locate_by_name(paths, folders[0], table)


def _locate_by_name(paths: Sequence[str], root: str, table: Path) -> list[str]:
    """For paths that lack an extension, lack folders, or have too many, as ImageNet-LT's do for `val/`."""
    wanted = {_nfc(path).rpartition("/")[2] for path in paths}
    namesakes = defaultdict(list)
    for file in walk_images(root):
        *parents, name = _nfc(file.removeprefix(root)).split("/")
        for spelling in wanted.intersection([name, name.rpartition(".")[0]]):
            namesakes[spelling].append((parents, file))
    files, found = [], False
    for path in paths:
        *listed, name = _nfc(path).split("/")
        fitting = [file for parents, file in namesakes.get(name, []) if _agree(listed, parents)]
        if len(fitting) > 1:
            raise DatasetError(
                f"{path} in {table} could be {fitting[0]} or {fitting[1]}. "
                "Give the folder that its paths start from: shard FOLDER DATASET --list TABLE."
            )
        found = found or bool(fitting)
        files.append(fitting[0] if fitting else _joined(root, path))
    if not found:
        raise DatasetError(
            f"None of the images in {table}, such as {paths[0]}, is under {root}. "
            "Give the folder that its paths start from: shard FOLDER DATASET --list TABLE."
        )
    return files


def _agree(listed: list[str], actual: list[str]) -> bool:
    """Whether one list of folders is the other with some left out."""
    shorter, longer = sorted((listed, actual), key=len)
    remaining = iter(longer)
    return all(folder in remaining for folder in shorter)
