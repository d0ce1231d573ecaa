"""Tells a cell with several labels from a name with several words."""

import re
from collections.abc import Collection, Iterator

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.samples import Source, some

# As Python and JSON write a list, and as Label Studio writes several choices.
_LIST = re.compile(r"""(?:\{\s*["']\w+["']\s*:\s*)?\[(.*)\]\s*\}?""")
# A tuple, a set, R's vector, or a list without quotes.
_BRACKETED = re.compile(r"c?[\[({][^\[\](){},]+(?:,[^\[\](){},]+)+[\])}]")
_ITEM = re.compile(r"""(["'])(.*?)\1|(\d+)""")
_NEVER_IN_NAMES = re.compile(r"\s*[;|]\s*")
_ALSO_IN_NAMES = (r"\s*,\s*", r"\s*[+&/:]\s*|\s+and\s+", r"\s+")


def single_label(cell: str) -> str:
    """The label in a list of one, such as `['cat']`, or else the cell."""
    cell = cell.replace("\N{NO-BREAK SPACE}", " ")
    items = _items(cell)
    return cell if items is None or len(items) > 1 else "".join(items)


def refuse_several_labels(source: Source) -> None:
    labels = {sample.label for samples in source.splits.values() for sample in samples}
    if several := set(_several(labels)):
        sample = next(one for samples in source.splits.values() for one in samples if one.label in several)
        raise DatasetError(
            f"Some cells hold several labels ({some(sorted(several))}), as for {sample.origin}, and an image "
            "has one label. Keep one in each cell, leave those images out with --drop-label, or pass "
            "--whole-labels to make each cell a class as it is written."
        )


def _items(cell: str) -> list[str] | None:
    listed = _LIST.fullmatch(cell)
    if listed is None or _ITEM.sub("", listed[1]).strip(", "):
        return None
    return [item[2] or item[3] or "" for item in _ITEM.finditer(listed[1])]


def _several(labels: Collection[str]) -> Iterator[str]:
    yield from (label for label in labels if len(_items(label) or "") > 1 or _BRACKETED.fullmatch(label))
    yield from (label for label in labels if re.fullmatch(r"\d+(?:(?:\s+|, )\d+)+|\d+(?:,\d+){2,}", label))
    divided = _divided(labels, _NEVER_IN_NAMES)
    if not _is_taxonomy(list(divided.values()), len(labels)):
        yield from divided
    folded = {label.casefold() for label in labels}
    for separator in _ALSO_IN_NAMES:
        divided = _divided(labels, re.compile(separator))
        words = {word for parts in divided.values() for word in parts}
        # Among many names, a few are made of others by chance: ImageNet has ski, mask and ski mask.
        combined = [label for label, parts in divided.items() if folded.issuperset(parts)]
        if 2 * len(combined) >= len(divided):
            yield from combined
        elif len(divided) > len(words):  # tags that seldom stand alone
            sets = set(map(frozenset, divided.values())) | {frozenset([label]) for label in folded}
            longer = [label for label, parts in divided.items() if any({*parts} - {w} in sets for w in parts)]
            if 2 * len(longer) > len(divided):
                yield from longer
    # A name has a space after its comma, and a number may have a decimal comma.
    yield from (
        label
        for label, parts in _divided(labels, re.compile(r",(?=[^\s\d])")).items()
        if not folded.isdisjoint(parts)
    )


def _divided(labels: Collection[str], separator: re.Pattern[str]) -> dict[str, list[str]]:
    parts = {label: list(filter(None, separator.split(label.casefold()))) for label in labels}
    return {label: words for label, words in parts.items() if len(words) > 1}


def _is_taxonomy(paths: list[list[str]], labels: int) -> bool:
    """Whether every label is a way down one tree, like `Aves;Corvidae;Pica`."""
    if len(paths) < labels or len(set(map(len, paths))) > 1:
        return False
    tops, leaves = {path[0] for path in paths}, {path[-1] for path in paths}
    return len(tops) < len(leaves) == len(paths) and tops.isdisjoint(leaves)
