"""Saves a sweep's tables, and never over a file that a sweep did not write."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from tdma_scale.errors import UserError
from tdma_scale.files import write_text
from tdma_scale.runs.record import file_digest

WRITTEN = ".tdma-scale-tables.json"  # digests of the tables that were saved last


def check_tables(folder: Path, names: Iterable[str]) -> None:
    own = set()
    with suppress(FileNotFoundError, ValueError):
        own.update(json.loads((folder / WRITTEN).read_bytes()))
    for path in (folder / name for name in names):
        if path.exists(follow_symlinks=False) and file_digest(path) not in own:
            raise UserError(f"{path} is not as a sweep left it, and is kept. Move it, or set another output.")


def recognise_tables(folder: Path, tables: Mapping[str, str]) -> None:
    """Version 1 kept no digests, so its tables are known by being what its cells give."""
    if not (folder / WRITTEN).exists():
        write_text(folder / WRITTEN, json.dumps(_digests(tables)))


def write_tables(folder: Path, tables: Mapping[str, str]) -> None:
    check_tables(folder, tables)
    folder.mkdir(parents=True, exist_ok=True)
    # The old digests stay, so that a kill between two files leaves none that is unknown.
    write_text(
        folder / WRITTEN,
        json.dumps([*_digests(tables), *filter(None, (file_digest(folder / name) for name in tables))]),
    )
    for name, text in tables.items():
        write_text(folder / name, text)


def _digests(tables: Mapping[str, str]) -> list[str]:
    return [sha256(text.encode()).hexdigest() for text in tables.values()]
