"""Reads `--class-names`: the text that prompts use for classes named by a number or a code."""

import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.samples import class_identity, some
from tdma_scale.shards.sources.tables.cells import DELIMITERS, is_wide, open_text, split_cells
from tdma_scale.shards.sources.tables.headings import plain

Rows = list[list[str]]

_ID_THEN_TEXT = re.compile(r"\s*(\S+?)(?:\s*[:=]\s*|\s+)(\S.*)")
_CODE = re.compile(r"[-\d.,]*|n\d{8}|/[mg]/\w+|#[0-9a-fA-F]{6}")  # a number, an id or a colour
_NUMBER_AND_SYNSET = re.compile(r"\d+ n\d{8}")
_ID_COLUMNS = 8  # how many leading columns may hold the id
# A heading of an earlier kind wins over one of a later kind.
_TEXT_HEADINGS = (
    re.compile("name|text|prompt"),
    re.compile(
        "(?:class|label|category|fine|finelabel|display|english|full|readable)(?:name|text)s?|names|title|"
        "species|breed"
    ),
)
_PARENT_HEADING = re.compile("super|parent")
_ASIDE_HEADING = re.compile("coarse|group|family|kingdom|colou?r|note|comment|remark|url")
_ID_HEADING = re.compile(
    "(?:class|label|category)?(?:id|index|idx|number|no|code)|label|class|target|wnid|synset"
)


def read_class_names(file: Path, labels: Sequence[str], other_ids: Sequence[str]) -> dict[str, str]:
    """The text that `file` gives for the source's `labels`, in order, and for any of `other_ids`."""
    ids = {name: name for name in [*labels, *other_ids]}
    # A spreadsheet saves 007 as 7.
    ids = {name.lstrip("0") or "0": name for name in ids if name.isdecimal()} | ids

    def class_of(cell: str) -> str | None:
        return ids.get(class_identity(cell)) or ids.get(re.sub(r"^(\d+)\.0+$", r"\1", cell))

    with open_text(file) as stream:
        text = stream.read()
        read, bare = (
            _json_pairs(text, file) if file.suffix.lower() == ".json" else _pairs(text, class_of, file)
        )
    keyed = ((class_of(key), " ".join(name.split())) for key, name in read)
    pairs = [(key, name) for key, name in keyed if key and name and not name.isdecimal()]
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


def _pairs(
    text: str, class_of: Callable[[str], str | None], file: Path
) -> tuple[list[tuple[str, str]], list[str]]:
    """The lines as (id, text), and as bare names."""
    lines = [line for line in text.replace("\0", "").splitlines(keepends=True) if line.strip()]
    tables = [[row.cells for row in split_cells(lines, delimiter)] for delimiter in DELIMITERS]
    aligned = [re.split(r"\s{2,}", line.strip()) for line in lines]
    words = [line.split() for line in lines]
    if 2 * sum(len(row) > 2 for row in aligned) > len(aligned):
        tables.append(aligned)
    if len(set(map(len, words))) == 1 and len(words[0]) > 2 and _ID_HEADING.fullmatch(plain(words[0][0])):
        tables.append(words)
    # As ImageNet's development kit has it: `n02119789 1 kit_fox`.
    if all(len(row) > 2 and _NUMBER_AND_SYNSET.fullmatch(" ".join(sorted(row[:2]))) for row in words):
        tables.append([[*row[:2], " ".join(row[2:])] for row in words])
    tables.append([list(match.groups()) for match in map(_ID_THEN_TEXT.match, lines) if match])

    def listed(rows: Rows, column: int) -> Rows:
        return [row for row in rows if is_wide(row) and column < len(row) and class_of(row[column])]

    def fit(rows: Rows, column: int) -> tuple[int, bool]:
        header = _header(rows, listed(rows, column))
        headed = column < len(header) and bool(_ID_HEADING.fullmatch(plain(header[column])))
        return len({row[column] for row in listed(rows, column)}), headed

    best = [(rows, max(range(_ID_COLUMNS), key=lambda n: fit(rows, n))) for rows in tables]
    rows, key = max(best, key=lambda reading: fit(*reading)[0])
    body = listed(rows, key)
    column = _text_column(_header(rows, body), body, key, file) if body else None
    return [(row[key], row[column]) for row in body if column is not None and column < len(row)], lines


def _header(rows: Rows, body: Rows) -> list[str]:
    """The row of headings above the classes, if there is one."""
    above = rows[: rows.index(body[0])] if body else []
    patterns = (*_TEXT_HEADINGS, _ID_HEADING)
    headers = (row for row in above if any(one.fullmatch(plain(cell)) for cell in row for one in patterns))
    return next(filter(is_wide, headers), [])


def _text_column(header: list[str], body: Rows, key: int, file: Path) -> int | None:
    # Without headings, cells that only some rows have are further names: `0,tench,Tinca tinca`.
    width = len(header) or min(map(len, body))
    texts = [
        n
        for n in range(width)
        if n != key and any(n < len(row) and not _CODE.fullmatch(row[n]) for row in body)
    ]
    if header:
        texts = [n for n in texts if not _PARENT_HEADING.match(plain(header[n]))]
        texts = [n for n in texts if not _ASIDE_HEADING.match(plain(header[n]))] or texts
    for pattern in _TEXT_HEADINGS if header else ():
        if headed := [n for n in texts if pattern.fullmatch(plain(header[n]))]:
            texts = headed
            break
    if len(texts) > 1:
        first = body[0] + [""] * width
        choices = [f"{header[n] if header else n + 1} (such as {first[n]!r})" for n in texts]
        raise DatasetError(
            f"Which column of {file} holds the classes' text: {' or '.join(choices)}? "
            "Head that column `name`, in a first line such as `id,group,name`, or remove the others."
        )
    if not texts and not header and width == 2 and key < 2:  # A code is the only text there is.
        return 1 - key
    return texts[0] if texts else None


def _json_pairs(text: str, file: Path) -> tuple[list[tuple[str, str]], list[str]]:
    try:
        stored = json.loads(text)
    except (json.JSONDecodeError, RecursionError) as error:
        raise DatasetError(f"{file} is not valid JSON ({error}).") from None
    if isinstance(stored, dict) and all(isinstance(name, str) for name in stored.values()):
        return list(stored.items()), []
    if isinstance(stored, list) and all(isinstance(name, str) for name in stored):
        return [], stored
    if isinstance(stored, list) and all(isinstance(x, dict) and {"id", "name"} <= x.keys() for x in stored):
        return [(str(category["id"]), str(category["name"])) for category in stored], []
    raise DatasetError(
        f'{file} should hold {{"class": "text", …}}, a list of texts, or a list of {{"id": …, "name": …}}.'
    )
