"""Chooses a table's columns of paths, labels, splits and groups."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.samples import usual_split
from tdma_scale.shards.sources.tables.cells import names_image
from tdma_scale.shards.sources.tables.headings import (
    PATH_HEADINGS,
    SPLIT_HEADINGS,
    NamedColumns,
    find_column,
    group_remarks,
    is_group_heading,
    likely_label_columns,
    plain,
    usual_label_columns,
    which_column,
)

_ON = re.compile(r"1(?:[.,]0+)?(?:e\+?0+)?|true|yes|x", re.IGNORECASE)
_OFF = re.compile(r"0(?:[.,]0+)?(?:e\+?0+)?|false|no|", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,]*")
_LABEL_STUDIO = {"annotationid", "annotator", "id", "createdat", "updatedat", "leadtime", "agreement"}


@dataclass(frozen=True)
class Columns:
    path: int
    labels: dict[int, str]  # with their headings: one column of labels, or a one-hot column for each class
    split: int | None
    group: int | None
    from_label_studio: bool
    remarks: list[str]


def mark(cell: str) -> bool | None:
    """What a cell of a one-hot column says; None if it is no such cell."""
    return True if _ON.fullmatch(cell) else False if _OFF.fullmatch(cell) else None


def choose_columns(
    header: list[str] | None, rows: Sequence[list[str]], wanted: NamedColumns, file: Path
) -> Columns:
    """`rows` are some from all over the table, beginning with its first."""
    width = max(2, len(header or rows[0]))
    values = [[row[n] if n < len(row) else "" for row in rows] for n in range(width)]
    headings = header or [f"column {n + 1}" if n < 2 or any(values[n]) else "" for n in range(width)]
    # pandas saves its row numbers under an empty heading, and reads that back as "Unnamed: 0".
    free = {n: text for n, text in enumerate(headings) if text and not text.startswith("Unnamed:")}
    if len({text.casefold() for text in free.values()}) < len(free):
        raise DatasetError(f"Two columns of {file} have the same heading. Rename one.")

    def take(found: Sequence[int | None], holds: str, option: str) -> int:
        if len(found) != 1 or found[0] is None:
            choices = [free[n] if header else f"{n + 1} (such as {values[n][0]!r})" for n in free]
            raise which_column(file, holds, option, choices)
        free.pop(found[0], None)
        return found[0]

    paths = [find_column(headings, wanted.path)] if wanted.path else _path_columns(free, rows[0], header)
    path = take(paths, "images' paths", "--path-column")
    group = take([find_column(headings, wanted.group)], "groups", "--group-column") if wanted.group else None
    named = _named_labels(headings, wanted.label, path) if wanted.label else []
    split = _split_column({n: text for n, text in free.items() if n not in named}, values)
    free = {n: text for n, text in free.items() if n != split}

    plains = set(map(plain, headings))
    from_label_studio = {"annotationid", "annotator"} <= plains or "/data/upload/" in values[path][0]
    if from_label_studio and not wanted.label:
        free = {n: text for n, text in free.items() if plain(text) not in _LABEL_STUDIO}
        if "choice" in free.values():
            named = [headings.index("choice")]
    one_hot = named if wanted.label or named else _one_hot_columns(free, values) if header else []
    if len(one_hot) > 1:
        labels = {n: headings[n] for n in one_hot}
    else:
        label = take(
            named if wanted.label or named else likely_label_columns(free), "labels", "--label-column"
        )
        labels = {label: headings[label]}
    repeating = [free[n] for n in free if n not in labels and 1 < len(set(values[n])) < len(rows)]
    remarks = group_remarks(repeating, file) if group is None else []
    return Columns(path, labels, split, group, from_label_studio, remarks)


def _path_columns(free: dict[int, str], first: list[str], header: list[str] | None) -> list[int]:
    paths = [n for n, cell in enumerate(first) if names_image(cell)]
    usual = [n for heading in PATH_HEADINGS for n in paths or free if plain(free.get(n, "")) == heading]
    return usual[:1] or paths or ([0] if header is None else [])


def _named_labels(headings: list[str], wanted: str, path: int) -> list[int]:
    """One column, or the one-hot columns in a list such as `cat,dog`."""
    whole = find_column(headings, wanted)
    found = [whole] if whole is not None else [find_column(headings, name) for name in wanted.split(",")]
    return [] if None in found or path in found else [n for n in found if n is not None]


def _split_column(free: dict[int, str], values: list[list[str]]) -> int | None:
    usual = {n: {usual_split(cell) for cell in set(values[n])} for n in free}
    headed = [n for heading in SPLIT_HEADINGS for n in free if plain(free[n]) == heading]
    # A column `dataset` as often says where an image came from.
    headed = [n for n in headed if plain(free[n]) != "dataset" or any(usual[n])]
    telling = [n for n in free if len(free) > 1 and len(usual[n]) > 1 and None not in usual[n]]
    return next(iter(headed + telling), None)


def _one_hot_columns(free: dict[int, str], values: list[list[str]]) -> list[int]:
    """The columns of 0 and 1, unless the labels could as well be in another."""
    if usual_label_columns(free):
        return []
    binary = [n for n in free if _is_binary(values[n])]
    for n in free.keys() - set(binary):
        distinct = set(values[n])
        is_measure = len(binary) > 2 and all(map(_NUMBER.fullmatch, distinct))
        is_identity = is_group_heading(free[n]) or plain(free[n]) in PATH_HEADINGS
        if len(distinct) > 1 and not (is_measure or is_identity):
            return []
    return binary


def _is_binary(cells: list[str]) -> bool:
    """A few other cells do not count against it, so that each is refused with its line."""
    marks: Counter[bool | None] = Counter()
    for cell, count in Counter(cells).items():
        marks[mark(cell)] += count
    return any(cells) and marks[False] > 0 and 4 * marks[None] <= len(cells)
