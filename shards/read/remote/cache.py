"""A size-limited folder of downloaded files, shared by all processes of a node.

Files are named by their checksum. A process *claims* the files that it is about to read, and room is made
from the others, least recently wanted first. Claims and downloads hold file locks, so they end with their
process however it dies. The cache deletes only inside a folder that it made.
"""

import errno
import fcntl
import os
import re
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum, auto
from pathlib import Path
from typing import BinaryIO

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.format.manifest import StoredFile

# Fixed, and not a share of the free space: every node must come to the same plan.
DEFAULT_SIZE = 50 * 10**9
FOLDER_NAME, MARK_NAME = "tdma_scale-cache", "made-by-tdma-scale"
_OURS = re.compile(r"[0-9a-f]{64}\.(cached|arriving)")


class Status(Enum):
    PRESENT = auto()
    ARRIVING = auto()  # another thread or process is downloading it
    NO_ROOM = auto()


class Cache:
    def __init__(self, folder: str | Path | None, size: int | None) -> None:
        self.size = DEFAULT_SIZE if size is None else size
        if folder is None:
            # On a cluster the temporary folder is on the node's own disk, and home is not.
            self.folder = Path(tempfile.gettempdir(), f"tdma_scale-{os.getuid()}")
        else:
            self.folder = Path(folder).expanduser().absolute() / FOLDER_NAME
        with self.writing():
            (_make_private if folder is None else _make_marked)(self.folder)

    def path(self, file: StoredFile) -> Path:
        name = f"{file.sha256}.cached"
        if not _OURS.fullmatch(name):
            raise DatasetError("The manifest holds a checksum that is not SHA-256. Shard the images again.")
        return self.folder / name

    def reserve(self, file: StoredFile, *, despite_claims: bool = False) -> "Download | Status":
        """Make room for a file and take on its download, or say why not."""
        path = self.path(file)
        arriving = path.with_suffix(".arriving")
        with self.locked():
            if path.exists():
                os.utime(path)
                return Status.PRESENT
            if _held(arriving):
                return Status.ARRIVING
            if not self._make_room(file.bytes, despite_claims):
                return Status.NO_ROOM
            stream = _hold(arriving)
            try:
                stream.truncate(file.bytes)  # so that others count it in full
            except OSError:
                stream.close()
                raise
            return Download(self, stream, path)

    def discard(self, file: StoredFile) -> None:
        with self.locked():
            self.path(file).unlink(missing_ok=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT)
            raise UserError(
                f"Cannot write to the cache in {self.folder} ({error.strerror}). "
                f"{'Make room, lower cache_size, or choose' if full else 'Choose'} another cache_dir."
            ) from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self.writing(), (self.folder / "cache.lock").open("ab") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.flock(lock, fcntl.LOCK_UN)  # Closing is not enough if the process forked meanwhile.

    def _make_room(self, needed: int, despite_claims: bool) -> bool:
        claimed: set[str] = set()
        finished, free = [], self.size
        for path in self.folder.iterdir():
            if re.fullmatch(r"[0-9a-f]{32}\.claim", path.name) and _held(path):
                claimed.update(path.read_text().split())
            elif _OURS.fullmatch(path.name) and (path.suffix == ".cached" or _held(path)):
                facts = path.stat()
                free -= facts.st_size
                if path.suffix == ".cached":
                    finished.append((facts.st_mtime_ns, facts.st_size, path))
        finished.sort(key=lambda entry: (entry[2].stem in claimed, entry[0]))
        evicted = []
        for _, size, path in finished:
            if free >= needed or (path.stem in claimed and not despite_claims):
                break
            evicted.append(path)
            free += size
        if free < needed:
            return False
        for path in evicted:
            path.unlink()
        return True


class Download:
    """Room in the cache for one file. Close it in any case; only `keep` makes the file visible."""

    def __init__(self, cache: Cache, stream: BinaryIO, path: Path) -> None:
        self._cache, self._path, self.stream = cache, path, stream

    def keep(self) -> None:
        self.stream.flush()
        with self._cache.locked():
            Path(self.stream.name).replace(self._path)
            self.stream.close()

    def close(self) -> None:
        if not self.stream.closed:
            with self._cache.locked(), self.stream:
                Path(self.stream.name).unlink(missing_ok=True)


class Claim:
    """The files that one reader wants kept, until it is closed."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        with cache.locked():
            self._stream = _hold(cache.folder / f"{secrets.token_hex(16)}.claim")

    def set(self, files: Iterable[StoredFile]) -> None:
        with self._cache.locked():
            self._stream.seek(0)
            self._stream.write(" ".join(file.sha256 for file in files).encode())
            self._stream.truncate()
            self._stream.flush()

    def close(self) -> None:
        # The collector may call this while its thread holds the cache's lock, so others remove the file.
        with suppress(OSError):  # `set` has reported a full disk
            self._stream.close()


def _hold(path: Path) -> BinaryIO:
    stream = path.open("xb")
    fcntl.flock(stream, fcntl.LOCK_EX)
    return stream


def _held(path: Path) -> bool:
    """Whether a live process holds the file. One that nobody holds is litter, and is removed."""
    try:
        with path.open("rb") as stream:
            fcntl.flock(stream, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    path.unlink()
    return False


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user. Choose a cache folder with cache_dir.")


def _make_marked(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # The mark is the first file written, so a rank that finds another's files then finds the mark too.
    if any(folder.iterdir()) and not (folder / MARK_NAME).exists():
        raise UserError(f"{folder} holds files that tdma-scale did not write. Choose another cache_dir.")
    (folder / MARK_NAME).touch()
