"""Reads a remote dataset through the node's cache, and downloads ahead of the reader."""

import hashlib
import os
import threading
import weakref
import zlib
from collections import deque
from collections.abc import Collection, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO

from tdma_scale.errors import UserError
from tdma_scale.shards.format.manifest import StoredFile
from tdma_scale.shards.read.failures import damaged
from tdma_scale.shards.read.reader import OpenShard, Record, altered, matches
from tdma_scale.shards.read.remote.cache import Cache, Claim, Download, Status
from tdma_scale.shards.read.remote.client import Remote
from tdma_scale.shards.read.remote.waiting import Stop

DOWNLOADS = 3  # at a time, for each reader
RANGE_REQUESTS = 32
CHECKSUM_TRIES = 3  # a fault that comes back this often is in the file, not the transfer
POLL_SECONDS = 0.02
# What all ranks together may ask by range of a server that limits requests, as the hub does.
LIMITED_RANGES = 64


class RemoteStore:
    def __init__(self, remote: Remote, cache: Cache, indexes: Sequence[StoredFile]) -> None:
        self.remote, self.cache = remote, cache
        self._ranges_left = LIMITED_RANGES // int(os.environ.get("WORLD_SIZE") or 1)
        # Indexes are memory-mapped, so evicting one would free nothing.
        claim = Claim(cache)
        claim.set(indexes)
        weakref.finalize(self, claim.close)

    def open(self, file: StoredFile, stop: Stop) -> BinaryIO:
        return self.remote.open(file, stop)

    def checked_path(self, file: StoredFile) -> Path:
        with suppress(FileNotFoundError):
            if not matches(self.cache.path(file), file):
                self.cache.discard(file)
        self.fetch(file, Stop(), despite_claims=True)
        return self.cache.path(file)

    def session(self) -> "RemoteSession":
        return RemoteSession(self)

    def allows_ranges(self, count: int, coming: bool) -> bool:
        """Whether to spend `count` requests on parts of a shard, which may be `coming` whole anyway."""
        if self.remote.folder.limits_requests:
            if coming or count > self._ranges_left:
                return False
            self._ranges_left -= count
        return self.remote.folder.serves_ranges

    def fetch(self, file: StoredFile, stop: Stop, *, despite_claims: bool) -> bool:
        """See that the file is in the cache, whoever downloads it. False if there is no room."""
        if file.bytes > self.cache.size:
            raise UserError(
                f"{self.remote.where(file.path)} has {file.bytes:,} bytes, more than the cache's "
                f"{self.cache.size:,}. Raise cache_size."
            )
        while True:
            stop.check()
            outcome = self.cache.reserve(file, despite_claims=despite_claims)
            if isinstance(outcome, Download):
                self.download(file, outcome, stop)
                return True
            if outcome is Status.PRESENT or (outcome is Status.NO_ROOM and not despite_claims):
                return outcome is Status.PRESENT
            stop.sleep(POLL_SECONDS)

    def download(self, file: StoredFile, target: Download, stop: Stop) -> None:
        with self.cache.writing(), closing(target):
            for _ in range(CHECKSUM_TRIES):
                digest = hashlib.sha256()
                target.stream.seek(0)
                with closing(self.remote.chunks(file, stop)) as chunks:
                    for chunk in chunks:
                        digest.update(chunk)
                        target.stream.write(chunk)
                if digest.hexdigest() == file.sha256:
                    return target.keep()
        raise damaged(self.remote.where(file.path), "altered: its checksum is not the manifest's")


class RemoteSession:
    """One pass over remote shards. Records of a shard that is not here yet are fetched by range."""

    def __init__(self, store: RemoteStore) -> None:
        self._store, self._remote, self._cache = store, store.remote, store.cache
        self._stop = Stop()
        self._requests = ThreadPoolExecutor(RANGE_REQUESTS, "tdma-range")
        self._claim: Claim | None = None
        self._downloaders: list[threading.Thread] = []
        self._changed = threading.Condition()
        self._queue: deque[StoredFile] = deque()
        self._coming: frozenset[StoredFile] = frozenset()
        self._failure: Exception | None = None

    def prefetch(self, files: Sequence[StoredFile]) -> None:
        if self._claim is None:
            self._claim = Claim(self._cache)
            for _ in range(DOWNLOADS):
                thread = threading.Thread(target=self._download_ahead, name="tdma-download", daemon=True)
                self._downloaders.append(thread)
                thread.start()
        with self._changed:
            self._claim.set(files)
            self._queue, self._coming = deque(files), frozenset(files)
            self._changed.notify_all()

    def read(self, wanted: dict[StoredFile, list[Record]], awaited: Collection[StoredFile]) -> list[bytes]:
        try:
            self._stop.check()
            return self._read(wanted, awaited)
        except Exception:
            if self._stop.is_set():  # Whatever went wrong followed from that.
                raise self._failure or CancelledError() from None
            raise

    def _read(self, wanted: dict[StoredFile, list[Record]], awaited: Collection[StoredFile]) -> list[bytes]:
        found, requests = {}, {}
        for file, records in wanted.items():
            images = self._read_cached(file, records, file in awaited)
            if images is None:
                requests[file] = [
                    self._requests.submit(self._read_range, file, run) for run in _runs(records)
                ]
            else:
                found[file] = images
        for file, replies in requests.items():
            found[file] = [image for reply in replies for image in self._stop.result(reply)]
        return [image for file in wanted for image in found[file]]

    def close(self) -> None:
        self._stop.set()
        with self._changed:
            self._changed.notify_all()
        self._requests.shutdown(wait=False)
        for thread in self._downloaders:
            thread.join(timeout=0.5)  # It removes what it has half downloaded, unless the disk is stuck.
        if self._claim is not None:
            self._claim.close()

    def _read_cached(self, file: StoredFile, records: list[Record], wait: bool) -> list[bytes] | None:
        faults = 0
        while True:
            try:
                return OpenShard(self._cache.path(file), file).read(records)
            except FileNotFoundError:
                if wait and self._store.fetch(file, self._stop, despite_claims=False):
                    continue
                if self._store.allows_ranges(len(_runs(records)), file in self._coming):
                    return None
                self._store.fetch(file, self._stop, despite_claims=True)
            except UserError:
                # The copy was whole when it arrived, so the local disk is the first suspect.
                self._cache.discard(file)
                faults += 1
                if faults == CHECKSUM_TRIES:
                    raise altered(self._remote.where(file.path), records[0]) from None

    def _read_range(self, file: StoredFile, run: list[Record]) -> list[bytes]:
        start = run[0].start
        for _ in range(CHECKSUM_TRIES):
            data = memoryview(self._remote.read(file, start, run[-1].end, self._stop))
            bad = [one for one in run if zlib.crc32(data[one.start - start : one.end - start]) != one.crc32]
            if not bad:
                return [bytes(data[one.offset - start :][: one.size]) for one in run]
        raise altered(self._remote.where(file.path), bad[0])

    def _download_ahead(self) -> None:
        try:
            while task := self._next_download():
                self._store.download(*task, self._stop)
        except CancelledError:
            pass
        except Exception as error:
            self._failure = error
            self._stop.set()  # so that no reader waits out the same failure again

    def _next_download(self) -> tuple[StoredFile, Download] | None:
        """Room goes to files in the order of need, so a late one never shuts out an early one."""
        while not self._stop.is_set():
            with self._changed:
                if not self._queue:
                    self._changed.wait_for(lambda: self._queue or self._stop.is_set())
                    continue
                file = self._queue[0]
                outcome = self._cache.reserve(file)
                if outcome is Status.NO_ROOM:
                    self._changed.wait(10 * POLL_SECONDS)  # for another process to move on
                    continue
                self._queue.popleft()
                if isinstance(outcome, Download):
                    return file, outcome
        return None


def _runs(records: list[Record]) -> list[list[Record]]:
    """Group neighbouring records, which one request can fetch."""
    runs: list[list[Record]] = []
    for record in records:
        if runs and runs[-1][-1].end == record.start:
            runs[-1].append(record)
        else:
            runs.append([record])
    return runs
