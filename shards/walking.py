"""Finding the image files under a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from tdma_scale.shards.images import IMAGE_SUFFIXES, is_image

_LITTER_PREFIXES = (".", "~$")
_LITTER_NAMES = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_LITTER_SUFFIXES = (
    *("~", ".bak", ".tmp", ".orig", "_original", ".part", ".crdownload"),
    # A camera's raw file and its sidecar would open as the thumbnail inside them.
    *(".arw", ".cr2", ".dng", ".nef", ".orf", ".pef", ".thm"),
)


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that operating systems, editors and cameras leave behind."""
    name = name.lower()
    return name.startswith(_LITTER_PREFIXES) or name.endswith(_LITTER_SUFFIXES) or name in _LITTER_NAMES


def find_images(folder: Path) -> list[Path]:
    """Every image under a folder, sorted: files named as images, and others that turn out to be."""
    return [Path(path) for path in walk_images(folder)]


def walk_images(folder: Path | str, _above: tuple[str, ...] = ()) -> Iterator[str]:
    """`find_images`, lazily and without the cost of a `Path` for each of millions of files."""
    real = os.path.realpath(folder)
    if real in _above:  # a link back to a folder that we are inside
        return
    with os.scandir(folder) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if is_litter(entry.name):
            continue
        if entry.is_dir():
            yield from walk_images(entry.path, (*_above, real))
        elif entry.name.lower().endswith(IMAGE_SUFFIXES) or (entry.is_file() and is_image(entry.path)):
            yield entry.path
