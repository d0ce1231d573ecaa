"""A dataset's files behind a URL: whole or by range, with retries."""

import io
import logging
import random
import time
from collections.abc import Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass
from typing import Any, BinaryIO, Protocol

from tdma_scale.errors import DatasetError
from tdma_scale.shards.format.manifest import MANIFEST_NAME, StoredFile
from tdma_scale.shards.read.failures import MISTAKEN, Failure, WrongSize, explain, wrong_size
from tdma_scale.shards.read.location import redact, split_url
from tdma_scale.shards.read.remote.waiting import PROGRESS_BYTES, Stop, Watch

BACK_OFF = (0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30, 30, 30)  # seconds to wait after each failure
LONGEST_TOLD_WAIT = 660  # two of the hub's five-minute windows
MANIFEST_BYTES = 256 << 20

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Patience:
    silence: float  # seconds without progress that end a try
    seconds: float  # and that end the read
    retries: int


# A wrong address should not take as long to report as an outage.
FIRST_CONTACT, LATER = Patience(20, 30, 6), Patience(30, 120, len(BACK_OFF))


class Folder(Protocol):
    serves_ranges: bool
    limits_requests: bool

    def pieces(
        self, path: str, start: int, end: int, size: int | None, watch: Watch
    ) -> Generator[bytes, None, None]:
        """One try at bytes `start` to `end` of a file. If its `size` is not known, it may end sooner."""


class Remote:
    def __init__(self, url: str, storage_options: dict[str, Any] | None) -> None:
        self.name = redact(url).rstrip("/")
        try:
            self.folder = _folder(url, storage_options or {})
            return
        except Exception as error:
            failure = explain(error)
        raise DatasetError(f"Cannot open {self.name} ({failure.cause}). {failure.remedy or MISTAKEN}")

    def where(self, path: str) -> str:
        return f"{self.name}/{path}"

    def manifest(self) -> bytes:
        """Fetch the manifest, and learn on the way whether the server can send a part of a file."""
        if not self.folder.limits_requests:
            list(self._pieces(None, 0, 1, Stop()))
        data = b"".join(self._pieces(None, 0, MANIFEST_BYTES, Stop()))
        if len(data) == MANIFEST_BYTES:
            raise DatasetError(f"{self.where(MANIFEST_NAME)} is too large to be a manifest. Check the URL.")
        return data

    def read(self, file: StoredFile, start: int, end: int, stop: Stop) -> bytes:
        return b"".join(self._pieces(file, start, end, stop))

    def chunks(self, file: StoredFile, stop: Stop) -> Generator[bytes, None, None]:
        return self._pieces(file, 0, file.bytes, stop)

    def open(self, file: StoredFile, stop: Stop) -> BinaryIO:
        return io.BufferedReader(_Stream(self.chunks(file, stop)))

    def _pieces(
        self, file: StoredFile | None, start: int, end: int, stop: Stop
    ) -> Generator[bytes, None, None]:
        """Part of a file, or else of the manifest. After a failure it goes on from where it was."""
        path, size = (file.path, file.bytes) if file else (MANIFEST_NAME, None)
        # A manifest may name only files of the same store: no other host, protocol or chain.
        if path.startswith("/") or "://" in path or "::" in path:
            raise DatasetError(
                f"The manifest of {self.name} names {redact(path)}, which is not a relative path. "
                "Index the shards again, in a folder beside them."
            )
        tries, mark = _Tries(self.where(path), LATER if file else FIRST_CONTACT, stop), start
        while start < end:
            stop.check()
            try:
                with closing(self.folder.pieces(path, start, end, size, tries.watch())) as pieces:
                    for piece in pieces:
                        start += len(piece)
                        yield piece
                        if start - mark >= PROGRESS_BYTES:
                            tries.reset()
                            mark = start
                if not file or start == end:
                    return
                failure = Failure("the reply ended early")
            except CancelledError:
                raise
            except WrongSize as error:
                if file and tries.failed >= 2:  # A proxy may have cut one reply.
                    raise wrong_size(self.where(path), error.size, file) from None
                failure = Failure("the file is cut short")
            except Exception as error:
                failure = explain(error)
            # Out here, so that no traceback holds the library's error.
            tries.pause(failure)


class _Tries:
    """The failures since a read last made progress."""

    def __init__(self, where: str, patience: Patience, stop: Stop) -> None:
        self._where, self._patience, self._stop = where, patience, stop
        self.reset()

    def reset(self) -> None:
        self.failed, self._told = 0, 0.0
        self._deadline = time.monotonic() + self._patience.seconds

    def watch(self) -> Watch:
        left = max(self._deadline - time.monotonic(), self._patience.silence / 2)
        return Watch(self._stop, min(self._patience.silence, left))

    def pause(self, failure: Failure) -> None:
        """Wait for the next try, or give up. A wait that the server asks for uses up no patience."""
        self.failed += 1
        told = failure.wait or 0
        self._told += told
        self._deadline += told
        problem = f"Cannot read {self._where} ({failure.cause})."
        if failure.remedy:
            raise DatasetError(f"{problem} {failure.remedy}")
        if self._told > LONGEST_TOLD_WAIT:
            raise DatasetError(f"{problem} The server asks for {told:,.0f} s more. Try again later.")
        late = self.failed > 1 and time.monotonic() > self._deadline  # once may be a suspended process
        if late or self.failed > self._patience.retries:
            raise DatasetError(
                f"{problem} Gave up after {self.failed} tries. Check the server and the network."
            )
        wait = told + BACK_OFF[self.failed - 1] * random.SystemRandom().uniform(0.5, 1)
        if wait >= 2:
            _log.warning("%s Trying again in %.0f s.", problem, wait)
        self._stop.sleep(wait)


def _folder(url: str, options: dict[str, Any]) -> Folder:
    match split_url(url).scheme:
        case "http" | "https":
            from tdma_scale.shards.read.remote.web import WebFolder

            return WebFolder(url, options)
        case "hf":
            from tdma_scale.shards.read.remote.hub import HubFolder

            return HubFolder(url, options)
    from tdma_scale.shards.read.remote.filesystems import FsspecFolder

    return FsspecFolder(url, options)


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._chunk.readinto(buffer):
            return count
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)
