"""Reads `--class-names`: the text that prompts use for classes named by a number or a code."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.rows import DELIMITERS, open_text, split_cells
from tdma_scale.shards.sources.samples import class_identity, some

_ID_THEN_TEXT = re.compile(r"\s*(\S+?)(?:\s*[:=]\s*|\s+)(\S.*)")
_ID_COLUMNS = 4  # how many leading columns may hold the id


def read_class_names(file: Path, labels: Sequence[str], other_ids: Sequence[str]) -> dict[str, str]:
    """The text that `file` gives for the source's `labels`, in order, and for any of `other_ids`."""
    with open_text(file) as stream:
        text = stream.read()
        readings, bare = _json_readings(text, file) if file.suffix.lower() == ".json" else _readings(text)
    ids = {name: name for name in [*labels, *other_ids]}
    # A spreadsheet saves 007 as 7.
    ids = {name.lstrip("0") or "0": name for name in ids if name.isdecimal()} | ids

    def matched(pairs: list[tuple[str, str]]) -> list[tuple[str, str]]:
        keyed = ((ids.get(class_identity(key)), " ".join(name.split())) for key, name in pairs)
        return [(key, name) for key, name in keyed if key and name and not name.isdecimal()]

    pairs = max(map(matched, readings), key=len, default=[])
    if not pairs and len(bare) == len(labels) and all(label.isdecimal() for label in labels):
        return dict(zip(labels, map(class_identity, bare), strict=True))
    if not pairs:
        raise DatasetError(
            f"{file} gives text for none of the classes ({some(labels)}). Each line should hold a class and "
            f"then its text, as in `{labels[0]},golden retriever`. Numbered classes may instead have exactly "
            "one line each, in order."
        )
    texts: dict[str, str] = {}
    for key, name in pairs:
        if texts.setdefault(key, name) != name:
            raise DatasetError(f"{file} calls {key!r} both {texts[key]!r} and {name!r}. Keep one.")
    return texts


def _readings(text: str) -> tuple[list[list[tuple[str, str]]], list[str]]:
    """Each way to read the lines as (id, text), and the lines as bare names."""
    lines = text.splitlines()
    readings = []
    for step in (1, -1):
        for delimiter in DELIMITERS:
            rows = [row.cells for row in split_cells(lines, delimiter)]
            for column in range(step < 0, _ID_COLUMNS):
                wide = (row for row in rows if len(row) > max(column, column + step))
                readings.append([(row[column], row[column + step]) for row in wide])
    readings.append([(match[1], match[2]) for match in map(_ID_THEN_TEXT.match, lines) if match])
    return readings, [line for line in lines if line.strip()]


def _json_readings(text: str, file: Path) -> tuple[list[list[tuple[str, str]]], list[str]]:
    try:
        stored = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise DatasetError(f"{file} is not valid JSON ({error}).") from None
    if isinstance(stored, dict) and all(isinstance(name, str) for name in stored.values()):
        return [list(stored.items())], []
    if isinstance(stored, list) and all(isinstance(name, str) for name in stored):
        return [], stored
    if isinstance(stored, list) and all(isinstance(x, dict) and {"id", "name"} <= x.keys() for x in stored):
        return [[(str(category["id"]), str(category["name"])) for category in stored]], []
    raise DatasetError(
        f'{file} should hold {{"class": "text", …}}, a list of texts, or a list of {{"id": …, "name": …}}.'
    )
