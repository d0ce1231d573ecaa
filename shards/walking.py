"""Finding the image files under a folder."""

import errno
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tdma_scale.shards.images import IMAGE_SUFFIXES, is_image

_LITTER_PREFIXES = (".", "~$")
_LITTER_NAMES = {
    *("__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information", "lost+found")
}
_LITTER_SUFFIXES = (
    *("~", ".bak", ".tmp", ".orig", "_original", ".part", ".crdownload"),
    # A camera's raw file and its sidecar would open as the thumbnail inside them.
    *(".arw", ".cr2", ".dng", ".nef", ".orf", ".pef", ".thm"),
)
_DOCUMENT_SUFFIXES = (".txt", ".md", ".csv", ".tsv", ".json", ".xml", ".yaml", ".pdf", ".zip")


def is_litter(name: str) -> bool:
    """Whether a file or folder is one that operating systems, editors and cameras leave behind."""
    name = name.lower()
    return name.startswith(_LITTER_PREFIXES) or name.endswith(_LITTER_SUFFIXES) or name in _LITTER_NAMES


def walk_images(folder: Path | str, on_broken: Callable[[str, str], None] | None = None) -> Iterator[str]:
    """Every image under a folder, sorted: files named as images, and others that turn out to be.

    A broken link or a closed folder may stand for many images. It goes to `on_broken` with the cause, or else
    is listed like an image, so that reading it fails.
    """

    def broken(path: str, why: str) -> Iterator[str]:
        if on_broken is None:
            yield path
        else:
            on_broken(path, why)

    def walk(folder: Path | str, above: tuple[str, ...]) -> Iterator[str]:
        real = os.path.join(os.path.realpath(folder), "")  # noqa: PTH118
        if any(inside.startswith(real) for inside in above):  # a link back to a folder that we are inside
            return
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        for entry in entries:
            if is_litter(entry.name):
                continue
            name = entry.name.lower()
            if entry.is_symlink() and (why := link_fault(entry.path)):
                if name.endswith(IMAGE_SUFFIXES):
                    yield entry.path
                elif not name.endswith(_DOCUMENT_SUFFIXES):
                    yield from broken(entry.path, why)
            elif entry.is_dir():
                if os.access(entry.path, os.R_OK | os.X_OK):
                    yield from walk(entry.path, (*above, real))
                else:
                    yield from broken(entry.path, "permission denied")
            elif name.endswith(IMAGE_SUFFIXES) or (entry.is_file() and is_image(entry.path)):
                yield entry.path

    return walk(folder, ())


def link_fault(path: str) -> str | None:
    """Why a link leads nowhere. None for a sound link, and for anything else."""
    try:
        os.stat(path)  # noqa: PTH116 (a dataset may be millions of links)
    except OSError as error:
        if os.path.islink(path):  # noqa: PTH114
            causes = {
                errno.ELOOP: "leads round in a loop",
                errno.ENOENT: "does not exist (is its drive mounted?)",
            }
            cause = causes.get(error.errno or 0, f"cannot be reached ({error.strerror})")
            return f"a link to {Path(path).readlink()}, which {cause}"
    return None
