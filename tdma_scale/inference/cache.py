"""A folder of files that can be made again: checked when read, and bounded in size.

A file never changes, and its name holds its key and its checksum. So any number of runs can share the
folder without a lock, on a network file system too.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tdma_scale.files import replacing
from tdma_scale.shards.sizes import parse_size

MARK = b"tdma_scale.cache/1\n"  # how each file begins
DEFAULT_SIZE = "8GB"
_NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}\.cached")


def cache_key(*parts: Any) -> str:
    """A name for everything that determines a file's content."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        setting = "TDMA_SCALE_CACHE_SIZE"
        self.size = parse_size(os.environ.get(setting) or DEFAULT_SIZE, setting)
        self._writable = True

    def files(self, key: str) -> list[Path]:
        return sorted(self.folder.glob(f"{key}-*.cached"))

    def read(self, path: Path) -> bytes | None:
        """The content, or None if the file is damaged or has gone."""
        try:
            with path.open("rb", buffering=0) as file:
                mark, content = file.read(len(MARK)), file.readall()
        except OSError:
            return None
        if mark != MARK or path != self._path(path.name[:32], content):
            return None
        with suppress(OSError):
            os.utime(path)  # it is now the last to be evicted
        return content

    def write(self, key: str, content: bytes) -> None:
        """Keep the content if it fits. A cache that cannot be written costs time, and never the job."""
        if not self._writable or len(MARK) + len(content) > self.size:
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._evict_down_to(self.size - len(MARK) - len(content))
            with replacing(self._path(key, content)) as temporary, temporary.open("wb") as file:
                file.writelines([MARK, content])
        except OSError as error:
            from tdma_scale.terminal import remarks

            self._writable = False
            remarks.print(f"Cannot write the cache in {self.folder} ({error.strerror}). Going on without it.")

    def _path(self, key: str, content: bytes) -> Path:
        checksum = hashlib.sha256(key.encode())
        checksum.update(content)
        return self.folder / f"{key}-{checksum.hexdigest()[:32]}.cached"

    def _evict_down_to(self, size: int) -> None:
        """Delete the files that were used longest ago: only those with both our kind of name and our mark."""
        found = []
        for entry in os.scandir(self.folder):
            with suppress(FileNotFoundError):  # another run evicted it
                if _NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                    found.append((entry.stat().st_mtime_ns, entry.stat().st_size, Path(entry)))
        excess = sum(length for _, length, _ in found) - size
        for _, length, path in sorted(found):
            if excess <= 0:
                break
            with suppress(FileNotFoundError, PermissionError), path.open("rb") as file:
                if file.read(len(MARK)) == MARK:
                    path.unlink()
                    excess -= length
