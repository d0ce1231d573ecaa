"""Reads the rows of a label table or a `path label` list, as spreadsheets, pandas and people save them."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple, TextIO

from tdma_scale.errors import DatasetError
from tdma_scale.shards.images import IMAGE_SUFFIXES

DELIMITERS = ("\t", ",", ";", "|")
_SPACES = " "  # a list, where paths and labels may hold spaces and nothing is quoted
_HEAD = 200  # lines in which the table must have begun
# Headings, in lower case and without spaces or punctuation. Earlier path headings win over later ones.
_PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "imgpath", "file", "filename", "imagefile", "image", "imagename"),
    *("img", "photo", "picture", "paths", "filepaths", "filenames", "images", "imageid", "id"),
)
_LABEL_HEADINGS = (
    *("label", "labels", "finelabel", "class", "classname", "classid", "labelname", "labelid"),
    *("category", "categoryname", "categoryid", "target", "species", "breed"),
)
_SPLIT_HEADINGS = ("split", "subset", "partition", "set", "dataset")
_LIST_LINE = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.*)", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    path: str
    label: str
    split: str | None


class Cells(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class _Columns:
    path: int
    label: int
    split: int | None


@contextmanager
def open_text(file: Path) -> Iterator[TextIO]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as text:
            yield text
    except UnicodeDecodeError:
        raise DatasetError(
            f'{file} is not UTF-8 text. Save it as UTF-8; a spreadsheet calls that "CSV UTF-8".'
        ) from None
    except csv.Error as error:
        raise DatasetError(
            f"{file} cannot be read as a table ({error}). Look for an unclosed quote."
        ) from None


def split_cells(lines: Iterable[str], delimiter: str) -> Iterator[Cells]:
    """The rows that are not blank, each cell without the space around it."""
    if delimiter == _SPACES:
        for number, line in enumerate(map(str.strip, lines), 1):
            if line:
                match = _LIST_LINE.fullmatch(line)
                yield Cells(number, list(match.groups()) if match else line.rsplit(maxsplit=1))
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield Cells(reader.line_num, cells)


def read_rows(
    file: Path, is_file: Callable[[str], bool], path_column: str | None, label_column: str | None
) -> Iterator[Row]:
    """`is_file` tells a first row whose image has an unusual name from a title."""
    with open_text(file) as text:
        head = list(islice(text, _HEAD))
        known = {*_PATH_HEADINGS, *_LABEL_HEADINGS, *map(_plain, filter(None, [path_column, label_column]))}
        delimiter = max((*DELIMITERS, _SPACES), key=lambda mark: _fit(list(split_cells(head, mark)), known))
        header, first = _beginning(list(split_cells(head, delimiter)), known, is_file, file)
        columns = _columns(header, first.cells, path_column, label_column, file)
        width = max(len(header or first.cells), columns.path + 1, columns.label + 1)
        for line, cells in split_cells(chain(head, text), delimiter):
            if line < first.line or cells == header or _is_comment(cells):
                continue
            if any(cells[width:]):
                raise DatasetError(
                    f"{file}, line {line}, has more cells than the {width} above it. "
                    f"Put quotes around a path or label that holds a {delimiter!r}."
                )
            cells += [""] * (width - len(cells))
            path, label = cells[columns.path], cells[columns.label]
            if re.search("[\r\n\0]", path + label):
                raise DatasetError(f"{file}, line {line}: a cell runs over several lines. Close its quote.")
            yield Row(line, path, label, None if columns.split is None else cells[columns.split])


def choose_label_column(headings: Sequence[str], wanted: str | None, where: object) -> str:
    """Which of the columns that could hold the labels does."""
    plain = {_plain(heading): heading for heading in headings}
    if wanted is not None:
        found = [plain[_plain(wanted)]] if _plain(wanted) in plain else []
    elif "label" in plain:
        found = [plain["label"]]
    else:
        found = [plain[heading] for heading in _LABEL_HEADINGS if heading in plain] or list(headings)
    if len(found) != 1:
        raise DatasetError(
            f"Which column of {where} holds the labels? Name one with --label-column: {', '.join(headings)}."
            if headings
            else f"{where} has no column of labels."
        )
    return found[0]


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


def _names_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("#") and not any(map(_names_image, cells))


def _is_wide(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1


def _headings_in(cells: list[str], known: set[str]) -> int:
    is_header = _is_wide(cells) and not any(map(_names_image, cells))
    return sum(_plain(cell) in known for cell in cells) if is_header else 0


def _fit(rows: list[Cells], known: set[str]) -> tuple[int, int, int]:
    """How well a delimiter explains the first lines."""
    wide = [row.cells for row in rows if _is_wide(row.cells)]
    with_image = [cells for cells in wide if any(map(_names_image, cells))]
    headings = max((_headings_in(cells, known) for cells in wide), default=0)
    return len(with_image), headings, sum(map(len, with_image or wide))


def _beginning(
    rows: list[Cells], known: set[str], is_file: Callable[[str], bool], file: Path
) -> tuple[list[str] | None, Cells]:
    """The header, if there is one, and the first row of data. Anything above them is a title."""

    def is_data(cells: list[str]) -> bool:
        return any(_names_image(cell) or is_file(cell) for cell in cells)

    first = next((n for n, row in enumerate(rows) if _is_wide(row.cells) and is_data(row.cells)), len(rows))
    above = [(_headings_in(row.cells, known), n) for n, row in enumerate(rows[: min(first, len(rows) - 1)])]
    headings, position = max(above, default=(0, 0))
    if headings and (headings > 1 or first < len(rows)):
        return rows[position].cells, rows[position + 1]
    if first < len(rows):
        while first and is_data(rows[first - 1].cells):  # rows that lack their label
            first -= 1
        before = rows[first - 1].cells if first else []
        fits = _is_wide(before) and len(before) == len(rows[first].cells)
        return before if fits else None, rows[first]
    if headings:
        position = min(n for count, n in above if count)
        return rows[position].cells, rows[position + 1]
    raise DatasetError(
        f"{file} has no rows with an image and its label. It should have a header such as `path,label`, "
        "and then a row for each image."
    )


def _columns(
    header: list[str] | None, first: list[str], path_column: str | None, label_column: str | None, file: Path
) -> _Columns:
    headings = header or [f"column {n + 1}" if cell else "" for n, cell in enumerate(first)]
    if header is None and sum(map(bool, first)) < 2:
        headings = ["column 1", "column 2"]
    # pandas saves its row numbers under an empty heading, and reads that back as "Unnamed: 0".
    named = {n: _plain(text) for n, text in enumerate(headings) if text and not text.startswith("Unnamed:")}
    if len(set(named.values())) < len(named):
        raise DatasetError(f"Two columns of {file} have the same heading. Rename one.")
    if path_column is not None:
        paths = [n for n in named if named[n] == _plain(path_column)]
    else:
        paths = [n for n, cell in enumerate(first) if _names_image(cell)]
        usual = [n for heading in _PATH_HEADINGS for n in paths or named if named.get(n) == heading]
        paths = usual[:1] or paths or ([0] if header is None else [])
    if len(paths) != 1:
        raise DatasetError(
            f"Which column of {file} holds the images' paths? "
            f"Name one with --path-column: {', '.join(headings[n] for n in named)}."
        )
    split = next((n for heading in _SPLIT_HEADINGS for n in named if named[n] == heading), None)
    others = [headings[n] for n in named if n not in (paths[0], split)]
    return _Columns(paths[0], headings.index(choose_label_column(others, label_column, file)), split)
