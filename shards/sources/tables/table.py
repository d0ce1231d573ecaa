"""Images named by a label table or a `path label` list."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.omissions import Omissions
from tdma_scale.shards.sources.samples import (
    TRAIN,
    Sample,
    Source,
    check_split_name,
    choose_split,
    counted,
    some,
    split_in_name,
    usual_split,
)
from tdma_scale.shards.sources.tables.headings import NamedColumns
from tdma_scale.shards.sources.tables.labels import single_label
from tdma_scale.shards.sources.tables.locating import find_file, locate
from tdma_scale.shards.sources.tables.rows import Row, read_rows

# Tables that Roboflow and Hugging Face put inside each split's folder.
SPLIT_TABLES = ("_classes.csv", "metadata.csv")
_NO_TABLES = (".json", ".jsonl", ".xlsx", ".xls", ".ods")


def read_table(
    table: Path, root: Path, split: str | None, wanted: NamedColumns, whole_labels: bool, omissions: Omissions
) -> Source:
    """Read `table`, whose paths start from `root` or else from its own folder."""
    if table.suffix.lower() in _NO_TABLES:
        raise DatasetError(f"Labels are not read from {table.suffix} files. Export {table} as CSV.")
    folders = [f"{root}/", f"{table.parent}/"]

    def is_file(path: str) -> bool:
        return any(find_file(folder, path) for folder in folders)

    def from_root(file: str) -> str:
        return file.removeprefix(folders[0])

    rows, columns = read_rows(table, is_file, wanted, whole_labels, omissions)
    rows = _with_plain_labels(rows)
    source = Source({}, _folder_names(rows), remarks=columns.remarks)
    lacking = "no label" if len(columns.labels) == 1 else "no class marked"
    splits = _by_split(rows, split, table)
    for name, members in splits.items():
        usable = [row for row in members if row.path and row.label]
        if not usable and name != TRAIN and TRAIN in splits:
            source.remarks.append(f"Left out the split {name!r}, which has no labels.")
            continue
        if not usable:
            raise DatasetError(
                f"{table} gives no image of {name!r} a label. Name another split with --split."
            )
        problems = {
            row.path
            or f"line {row.line}": f"{lacking if row.path else 'no path'} on line {row.line} of {table}"
            for row in members
            if not ((row.path and row.label) or omissions.exclude(row.path))
        }
        files = locate([row.path for row in usable], folders, table, omissions)
        found = [
            (row, file)
            for row, file in zip(usable, files, strict=True)
            if not omissions.exclude(row.path, from_root(file))
        ]
        _check_one_label(found, table)
        if (
            columns.from_label_studio
        ):  # It has a row for each annotation, and one for each task that has none.
            found = [
                (row._replace(path=from_root(file)), file) for file, row in {f: r for r, f in found}.items()
            ]
            if problems:
                source.remarks.append(
                    f"Left out {counted(len(problems), 'row')} with no label: {some(problems)}."
                )
            problems = {}
        source.splits[name] = [Sample.of_file(row.path, row.label, file, row.group) for row, file in found]
        source.unusable[name] = problems
    return source


def _with_plain_labels(rows: list[Row]) -> list[Row]:
    labels = {label: single_label(label) for label in {row.label for row in rows}}
    # pandas writes whole numbers as 1.0 once their column has had a gap.
    forms = (r"(\d+(\.00?)?)?", r"(\d+,00?)?")
    if any(all(re.fullmatch(form, label) for label in labels.values()) for form in forms):
        labels = {label: re.sub(r"[.,].*", "", number) for label, number in labels.items()}
    return [row if labels[row.label] == row.label else row._replace(label=labels[row.label]) for row in rows]


def _by_split(rows: list[Row], wanted: str | None, table: Path) -> dict[str, list[Row]]:
    if not rows:
        raise DatasetError(f"{table} lists no images.")
    if rows[0].split is None:
        name = table.absolute().parent.name if table.name in SPLIT_TABLES else ""
        return {wanted or usual_split(name) or split_in_name(table.name) or TRAIN: rows}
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


def _check_one_label(found: Sequence[tuple[Row, str]], table: Path) -> None:
    seen: dict[str, Row] = {}
    for row, file in found:
        earlier = seen.setdefault(file, row)
        if earlier.label != row.label:
            raise DatasetError(
                f"{table} labels {file} {earlier.label!r} on line {earlier.line} and {row.label!r} on line "
                f"{row.line}. An image has one label: remove one of the rows."
            )
