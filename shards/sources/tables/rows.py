"""Reads the rows of a label table or a `path label` list."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.omissions import Omissions
from tdma_scale.shards.sources.samples import some, within_limit
from tdma_scale.shards.sources.tables.cells import (
    DELIMITERS,
    Cells,
    is_wide,
    names_image,
    open_text,
    split_cells,
)
from tdma_scale.shards.sources.tables.columns import Columns, choose_columns, mark
from tdma_scale.shards.sources.tables.headings import LABEL_HEADINGS, PATH_HEADINGS, NamedColumns, plain
from tdma_scale.shards.sources.tables.lists import Cut, list_cutter, path_and_label

_HEAD = 200  # lines in which the table must have begun
_LOOKED_AT = 2000  # further rows, from all over the table, by which its columns are judged


class Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str | None
    group: str


def read_rows(
    file: Path, is_file: Callable[[str], bool], wanted: NamedColumns, whole_labels: bool, omissions: Omissions
) -> tuple[list[Row], Columns]:
    """`is_file` tells a first row whose image has an unusual name from a title."""
    with open_text(file) as text:
        lines = list(within_limit(text, file))
        head, step = lines[:_HEAD], len(lines) // _LOOKED_AT + 1
        named = {plain(name) for name in wanted if name and not name.isdecimal()}
        known = {*PATH_HEADINGS, *LABEL_HEADINGS, *named}
        candidates: list[str | Cut] = [*DELIMITERS, path_and_label]
        delimiter = max(candidates, key=lambda one: _fit(list(split_cells(head, one)), known))
        if delimiter is path_and_label and not whole_labels:
            by_number = any(name and name.isdecimal() for name in wanted)
            delimiter = list_cutter(head + lines[_HEAD::step], known, by_number)
        header, first = _beginning(list(split_cells(head, delimiter)), known, is_file, file)
        width = max(2, len(header or first.cells))

        def body() -> Iterator[Cells]:
            for row in split_cells(lines, delimiter):
                if row.line >= first.line and row.cells != header and not _is_comment(row.cells):
                    yield row

        looked_at = [row.cells for row in islice(body(), _HEAD)] or [first.cells]
        if width > 2:
            looked_at += [row.cells for row in islice(body(), _HEAD, None, step)]
        columns = choose_columns(header, looked_at, wanted, file)
        classes = {
            n: name for n, name in columns.labels.items() if name.casefold() != "unlabeled"
        }  # Roboflow's
        rows = []
        for line, cells in body():
            _check_width(cells, width, delimiter, file, line)
            cells += [""] * (width - len(cells))
            if len(columns.labels) > 1:
                label = _one_hot_label(cells, classes, whole_labels, omissions, f"{file}, line {line},")
            else:
                label = cells[next(iter(columns.labels))]
            if re.search("[\r\n\0]", cells[columns.path] + label):
                raise DatasetError(f"{file}, line {line}: a cell runs over several lines. Close its quote.")
            path = cells[columns.path].replace("\\", "/").removeprefix("./")
            split = None if columns.split is None else cells[columns.split]
            rows.append(Row(line, path, label, split, "" if columns.group is None else cells[columns.group]))
        return rows, columns


def _check_width(cells: list[str], width: int, delimiter: str | Cut, file: Path, line: int) -> None:
    if isinstance(delimiter, str):
        if any(cells[width:]):
            raise DatasetError(
                f"{file}, line {line}, has more cells than the {width} above it. "
                f"Put quotes around a path or label that holds a {delimiter!r}."
            )
    elif len(cells) not in (1, width):  # Nothing shows which of its cells is missing.
        raise DatasetError(
            f"{file}, line {line}, has {len(cells)} columns where the first has {width}. Put two spaces "
            "between columns, or pass --whole-labels if all that follows a path is its label."
        )


def _one_hot_label(
    cells: Sequence[str], classes: dict[int, str], whole_labels: bool, omissions: Omissions, where: str
) -> str:
    marked = []
    for n, name in classes.items():
        if cells[n] not in ("0", "0.0"):  # nearly all are
            if (on := mark(cells[n])) is None:
                raise DatasetError(f"{where} has {cells[n]!r} under {name!r}, which should hold 0 or 1.")
            marked += [name] * on
    kept = [name for name in marked if not omissions.drop(name)] or marked[:1]
    if len(kept) > 1 and not whole_labels:
        raise DatasetError(
            f"{where} marks several classes ({some(kept)}), and an image has one label. Keep one, name the "
            "classes' columns as in --label-column cat,dog, or pass --whole-labels to make each combination "
            "a class."
        )
    return "+".join(kept)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(map(names_image, cells))


def _headings_in(cells: list[str], known: set[str]) -> int:
    is_header = is_wide(cells) and not any(map(names_image, cells))
    return sum(plain(cell) in known for cell in cells) if is_header else 0


def _fit(rows: list[Cells], known: set[str]) -> tuple[int, int, int]:
    """How well a delimiter explains the first lines."""
    wide = [row.cells for row in rows if is_wide(row.cells)]
    with_image = [cells for cells in wide if any(map(names_image, cells))]
    headings = max((_headings_in(cells, known) for cells in wide), default=0)
    return len(with_image), headings, sum(map(len, with_image or wide))


def _beginning(
    rows: list[Cells], known: set[str], is_file: Callable[[str], bool], file: Path
) -> tuple[list[str] | None, Cells]:
    """The header, if there is one, and the first row of data. Anything above them is a title."""

    def is_data(cells: list[str]) -> bool:
        return any(names_image(cell) or is_file(cell) for cell in cells)

    first = next((n for n, row in enumerate(rows) if is_wide(row.cells) and is_data(row.cells)), len(rows))
    above = [(_headings_in(row.cells, known), n) for n, row in enumerate(rows[: min(first, len(rows) - 1)])]
    headings, position = max(above, default=(0, 0))
    if headings and (headings > 1 or first < len(rows)):
        return rows[position].cells, rows[position + 1]
    if first < len(rows):
        while first and is_data(rows[first - 1].cells):  # rows that lack their label
            first -= 1
        before = rows[first - 1].cells if first else []
        fits = is_wide(before) and len(before) == len(rows[first].cells)
        return before if fits else None, rows[first]
    if headings:
        position = min(n for count, n in above if count)
        return rows[position].cells, rows[position + 1]
    raise DatasetError(
        f"{file} has no rows with an image and its label. It should have a header such as `path,label`, "
        "and then a row for each image."
    )
