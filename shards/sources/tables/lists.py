"""Lists with spaces for delimiters, where a space may as well be part of a path or a label."""

import re
from collections.abc import Callable, Container, Sequence
from itertools import pairwise

from tdma_scale.shards.images import IMAGE_SUFFIXES
from tdma_scale.shards.sources.samples import usual_split
from tdma_scale.shards.sources.tables.headings import plain

Cut = Callable[[str], list[str]]

_LINE = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, IMAGE_SUFFIXES))}))\s+(.*)", re.IGNORECASE)
_GAP = re.compile(r"\s{2,}|\t")
_NUMBER = re.compile(r"-?\d+(?:[.,]\d+)?")


def path_and_label(line: str) -> list[str]:
    match = _LINE.fullmatch(line)
    return list(match.groups()) if match else line.rsplit(maxsplit=1)


def list_cutter(lines: Sequence[str], known: Container[str], column_named: bool) -> Cut:
    """How to cut a line into cells, going by some `lines` from all over the list and the `known` headings."""
    lines = [line for line in map(str.strip, lines) if line]
    matches = list(map(_LINE.fullmatch, lines))
    if not any(matches):  # ids for paths
        rows = [line.split() for line in lines if not line.startswith("#")]
        regular = len(set(map(len, rows))) == 1 and len({row[0] for row in rows}) == len(rows)
        return str.split if regular else path_and_label
    first = next(n for n, match in enumerate(matches) if match)
    header = lines[first - 1].split() if first else []
    cut = _label_cutter([match[2] for match in matches if match], header, known, column_named)
    if cut is None:
        return path_and_label
    return lambda line: [match[1], *cut(match[2])] if (match := _LINE.fullmatch(line)) else _cut_header(line)


def _label_cutter(
    rests: list[str], header: list[str], known: Container[str], column_named: bool
) -> Cut | None:
    """How to cut what follows the path, if that is several columns and not a name like `golden retriever`."""
    words = [rest.split() for rest in set(rests)]
    counts = set(map(len, words))
    aligned = 3 * sum(bool(_GAP.search(rest)) for rest in rests) >= len(rests)
    if len(counts) == 1 and (count := min(counts)) > 1:
        varying = [set(column) for column in zip(*words, strict=True) if len(set(column)) > 1]
        coded = any(all(map(_NUMBER.fullmatch, cells)) or all(map(usual_split, cells)) for cells in varying)
        headed = (
            len(header) == count + 1
            and any(plain(word) in known for word in header)
            and not any(plain(one + other) in known for one, other in pairwise(header))
        )
        if not aligned and (headed or ((column_named or coded) and len(varying) > 1)):
            return str.split
    if aligned:
        width = max(len(_GAP.split(rest)) for rest in rests)
        # The widest cell of a column may leave a single space before the next.
        return lambda rest: rest.split() if len(rest.split()) == width else _GAP.split(rest)
    numbered = min(counts) > 1 and all(_NUMBER.fullmatch(row[0]) for row in words)
    named = not any(_NUMBER.fullmatch(row[-1]) for row in words)
    if numbered and named and len({tuple(row[1:]) for row in words}) > 1:
        return lambda rest: rest.split(maxsplit=1)
    return None


def _cut_header(line: str) -> list[str]:
    cells = _GAP.split(line)
    return cells if len(cells) > 2 else line.split()
