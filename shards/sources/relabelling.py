"""`--relabel`: a table of corrections, such as `audit` writes, laid over a source's own labels."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.omissions import Omissions
from tdma_scale.shards.sources.samples import Source, class_identity, counted, some
from tdma_scale.shards.sources.tables.headings import NamedColumns, UnknownColumn
from tdma_scale.shards.sources.tables.rows import read_rows


def relabel(found: Source, tables: Sequence[Path], class_ids: Collection[str]) -> str:
    """Change the samples' labels, which are class ids by now, and say what was done. A later table wins."""
    origins = {_as_read(sample.origin) for samples in found.splits.values() for sample in samples}
    labels = {
        path: label for table in tables for path, label in _corrections(table, origins, class_ids).items()
    }
    changed = dropped = 0
    for name, samples in found.splits.items():
        wanted = [labels.get(_as_read(sample.origin), sample.label) for sample in samples]
        pairs = [(sample, label) for sample, label in zip(samples, wanted, strict=True) if label]
        changed += sum(sample.label != label for sample, label in pairs)
        dropped += len(samples) - len(pairs)
        found.splits[name] = [sample._replace(label=label) for sample, label in pairs]
    return f"--relabel changed {counted(changed, 'label')}, and left out {counted(dropped, 'image')}."


def _corrections(table: Path, origins: Collection[str], class_ids: Collection[str]) -> dict[str, str]:
    columns, omissions = NamedColumns("path", "label"), Omissions(table.parent, (), ())
    try:
        rows = read_rows(table, origins.__contains__, columns, True, omissions)[0]
    except UnknownColumn:  # those options are for --list
        raise DatasetError(
            f"{table} needs the headings `path` and `label`, as `audit` writes them."
        ) from None
    labels: dict[str, str] = {}
    for row in rows:
        path, label = _as_meant(row.path, origins), _as_meant(row.label, class_ids)
        if label and label not in class_ids:
            raise DatasetError(
                f"{table}, line {row.line}: {label!r} is none of the classes ({some(class_ids)}). "
                "Mend it or, if it is a new class, name it with --add-class."
            )
        if labels.setdefault(path, label) != label:
            raise DatasetError(f"{table}, line {row.line}, gives {path} a second label. Keep one.")
    if missing := [path for path in labels if path not in origins]:
        raise DatasetError(
            f"{table} names {counted(len(missing), 'image')} that the source lacks ({some(missing)}). "
            "Give the source that was audited, or delete those rows."
        )
    return labels


def _as_read(origin: str) -> str:
    return class_identity(origin).replace("\\", "/").removeprefix("./")


def _as_meant(cell: str, known: Collection[str]) -> str:
    """Without the apostrophe that keeps a spreadsheet from taking it for a formula."""
    text = class_identity(cell)
    return text if text in known else re.sub(r"^'(?=\s*[=+@-])", "", text)
