"""Cuts a table's text into cells, as spreadsheets, pandas and people save it."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TextIO

from tdma_scale.errors import DatasetError
from tdma_scale.shards.images import IMAGE_SUFFIXES
from tdma_scale.shards.sources.tables.lists import Cut

DELIMITERS = ("\t", ",", ";", "|")


class Cells(NamedTuple):
    line: int
    cells: list[str]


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


def split_cells(lines: Iterable[str], delimiter: str | Cut) -> Iterator[Cells]:
    """The rows that are not blank, each cell without the space around it."""
    if not isinstance(delimiter, str):
        yield from (Cells(n, delimiter(line)) for n, line in enumerate(map(str.strip, lines), 1) if line)
        return
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for row in reader:
        if any(cells := [cell.strip() for cell in row]):
            yield Cells(reader.line_num, cells)


def names_image(cell: str) -> bool:
    return cell.lower().endswith(IMAGE_SUFFIXES)


def is_wide(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1
