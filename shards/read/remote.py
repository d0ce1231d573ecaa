"""A dataset's files behind an fsspec URL: ranged reads, retries, and messages free of credentials."""

import io
import logging
import posixpath
import random
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from typing import Any, BinaryIO, TypeVar
from urllib.parse import quote

from tdma_scale.errors import DatasetError
from tdma_scale.shards.format.manifest import MANIFEST_NAME, StoredFile
from tdma_scale.shards.read.location import redact

# Seconds to wait after each failure. A wrong address should not take as long to report as an outage.
BACK_OFF = (0.05, 0.1, 0.2, 0.5, 1, 2, 4, 8, 15, 30, 30, 30)
FIRST_CONTACT_RETRIES = 6
CHUNK_BYTES = 16 << 20
SILENCE_SECONDS = 60

Result = TypeVar("Result")
_log = logging.getLogger(__name__)


def wrong_size(where: str, size: int, file: StoredFile) -> DatasetError:
    fault = "cut short" if size < file.bytes else "altered"
    return damaged(where, f"{fault}: it has {size:,} bytes and the manifest says {file.bytes:,}")


def damaged(where: str, fault: str) -> DatasetError:
    return DatasetError(f"{where} is {fault}. Copy the file again, or shard the images again.")


class ShortReply(Exception):
    """A reply that ended early, without the connection saying so."""


class Remote:
    def __init__(self, url: str, storage_options: dict[str, Any] | None) -> None:
        import fsspec

        self.name = redact(url).rstrip("/")
        self._http = url.startswith(("http://", "https://"))
        options = dict(storage_options or {})
        if self._http:
            import aiohttp

            # aiohttp's own limit is on the whole reply, which a large shard on a slow link would pass.
            timeout = aiohttp.ClientTimeout(sock_connect=SILENCE_SECONDS, sock_read=SILENCE_SECONDS)
            options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
            options["headers"] = {"Accept-Encoding": "identity", **options.get("headers", {})}
        try:
            self._files, self._root = fsspec.core.url_to_fs(url, **options)
        except ImportError as error:
            raise DatasetError(f"Cannot open {self.name}: {error}.") from None
        except Exception as error:
            raise DatasetError(
                f"Cannot open {self.name} ({_describe(error)}). Check the URL and the storage options."
            ) from None
        self._measured: set[StoredFile] = set()
        self.serves_ranges = True

    def where(self, path: str) -> str:
        return f"{self.name}/{path}"

    def manifest(self) -> bytes:
        """Fetch the manifest, and learn on the way whether the server can send a part of a file."""
        url = self._url(MANIFEST_NAME)

        def fetch() -> bytes:
            first, whole = self._files.cat_file(url, start=0, end=1), self._files.cat_file(url)
            if not first or self._files.size(url) not in (None, len(whole)):
                raise ShortReply
            self.serves_ranges = len(first) == 1
            return bytes(whole)

        return self._retrying(fetch, MANIFEST_NAME, threading.Event(), FIRST_CONTACT_RETRIES)

    def read(self, file: StoredFile, start: int, end: int, stop: threading.Event) -> bytes:
        """Bytes `start` to `end` of a file, which must be all of it unless the server sends ranges."""
        url = self._url(file.path)
        part = {"start": start, "end": end} if self.serves_ranges else {}

        def fetch() -> bytes:
            if file not in self._measured and (size := self._files.size(url)) not in (None, file.bytes):
                raise wrong_size(self.where(file.path), size, file)
            # After a failure the size is asked again: it tells a broken reply from a file cut short.
            try:
                data: bytes = self._files.cat_file(url, **part)
                if len(data) != end - start:
                    raise ShortReply
            except Exception:
                self._measured.discard(file)
                raise
            self._measured.add(file)
            return data

        return self._retrying(fetch, file.path, stop, len(BACK_OFF))

    def chunks(self, file: StoredFile, stop: threading.Event) -> Iterator[bytes]:
        """A whole file, in parts that are each retried on their own."""
        step = CHUNK_BYTES if self.serves_ranges else max(file.bytes, 1)
        for start in range(0, file.bytes, step):
            yield self.read(file, start, min(start + step, file.bytes), stop)

    def open(self, file: StoredFile) -> BinaryIO:
        return io.BufferedReader(_Stream(self.chunks(file, threading.Event())))

    def _url(self, path: str) -> str:
        # A manifest may name only files of the same store: no other host, protocol or chain.
        if path.startswith("/") or "://" in path or "::" in path:
            raise DatasetError(
                f"The manifest of {self.name} names {redact(path)}, which is not a relative path. "
                "Index the shards again, in a folder beside them."
            )
        if not self._http:
            return posixpath.normpath(posixpath.join(self._root, path))
        folder, mark, query = self._root.partition("?")
        return f"{folder.rstrip('/')}/{quote(path)}{mark}{query}"

    def _retrying(
        self, fetch: Callable[[], Result], path: str, stop: threading.Event, retries: int
    ) -> Result:
        waits = iter(BACK_OFF[:retries])
        while not stop.is_set():
            try:
                return fetch()
            except DatasetError:
                raise
            except Exception as error:
                # fsspec reports any failure to ask an HTTP file's size as "not found".
                hidden = error.__cause__ if self._http and isinstance(error, FileNotFoundError) else None
                cause, remedy = _describe(hidden or error), _remedy(hidden or error)
            # Raised out here so that no traceback holds the library's error, which quotes the full URL.
            wait = next(waits, None)
            if remedy or wait is None:
                remedy = remedy or f"Gave up after {retries + 1} tries. Check the server and the network."
                raise DatasetError(f"Cannot read {self.where(path)} ({cause}). {remedy}")
            if wait >= 4:
                _log.warning("Cannot read %s (%s). Trying again.", self.where(path), cause)
            stop.wait(wait * random.SystemRandom().uniform(0.5, 1))
        raise CancelledError


def _describe(error: BaseException) -> str:
    status = getattr(error, "status", None)
    return f"HTTP {status}" if isinstance(status, int) else type(error).__name__


def _remedy(error: BaseException) -> str | None:
    """What the user should do, or None where trying again may help."""
    status = getattr(error, "status", None)
    if isinstance(error, FileNotFoundError) or status in (404, 410):
        return "It is missing: check the URL, and that the whole dataset was uploaded."
    if isinstance(error, PermissionError) or status in (401, 403) or "Credentials" in type(error).__name__:
        return "Access was refused: check the credentials."
    if isinstance(error, ValueError | TypeError) or status == 400 or "Validation" in type(error).__name__:
        return "Check the URL and the storage options."
    return None


class _Stream(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._chunk = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._chunk.readinto(buffer):
            return count
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.readinto(buffer)
