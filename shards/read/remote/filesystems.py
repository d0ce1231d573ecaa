"""Files in S3, in Google Cloud Storage, or behind any other fsspec URL."""

import logging
import posixpath
import time
from collections.abc import Callable, Generator
from typing import Any

import fsspec

from tdma_scale.shards.format.manifest import MANIFEST_NAME
from tdma_scale.shards.read.failures import REFUSED, Failure, WrongSize, explain
from tdma_scale.shards.read.location import split_url
from tdma_scale.shards.read.remote.waiting import PROGRESS_BYTES, Watch, event_loop

# A request shows no progress until it is done, so its size follows the link's speed.
FIRST_PIECE_BYTES, LARGEST_PIECE_BYTES = 1 << 20, 16 << 20
QUICK_SECONDS = 2
_QUIET = logging.NullHandler()


class FsspecFolder:
    serves_ranges = True
    limits_requests = False

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        self._open = _opener(url, options)
        self._opened: tuple[Any, str] | None = None
        self._measured: set[str] = set()
        self._piece = FIRST_PIECE_BYTES

    def pieces(
        self, path: str, start: int, end: int, size: int | None, watch: Watch
    ) -> Generator[bytes, None, None]:
        files, root = self._opened = self._opened or self._open(watch)
        path = posixpath.normpath(posixpath.join(root, path))
        try:
            if size is None or path not in self._measured:
                found = _ask(files, "size", watch, path)
                if size is not None and found not in (None, size):
                    raise WrongSize(found)
                end = end if found is None else min(end, found)
                self._measured.add(path)
            while start < end:
                asked, began = min(self._piece, end - start), time.monotonic()
                piece = _ask(files, "cat_file", watch, path, start=start, end=start + asked)
                if len(piece) != asked:
                    raise Failure("the reply has the wrong length")
                if asked == self._piece:
                    fitting = int(asked * min(QUICK_SECONDS / (time.monotonic() - began), 4))
                    self._piece = min(max(fitting, PROGRESS_BYTES), LARGEST_PIECE_BYTES)
                watch.received(asked)
                start += asked
                yield piece
        except Exception:
            # The size is asked again: it tells a broken reply from a file cut short.
            self._measured.discard(path)
            self._piece = PROGRESS_BYTES
            raise


def _opener(url: str, options: dict[str, Any]) -> Callable[[Watch], tuple[Any, str]]:
    """Import the service's package now. Opening it waits for a `Watch`, as it may search for credentials."""
    scheme, root = split_url(url).scheme, url.partition("://")[2]
    ours = {"loop": event_loop(), "skip_instance_cache": True, "use_listings_cache": False} | options
    if scheme in ("s3", "s3a"):
        from s3fs import S3FileSystem  # type: ignore[import-untyped]

        return lambda watch: (_open_s3(S3FileSystem, root, ours, watch), root)
    if scheme in ("gs", "gcs"):
        # The class that fsspec would choose first asks about the bucket over gRPC.
        from gcsfs.core import GCSFileSystem  # type: ignore[import-untyped]

        logging.getLogger("gcsfs").addHandler(_QUIET)  # or it prints a traceback for each refusal
        ours["session_kwargs"] = {"trust_env": True} | options.get("session_kwargs", {})
        return lambda watch: (watch.call(GCSFileSystem, **ours), root)
    return lambda watch: watch.call(fsspec.core.url_to_fs, url, **options)


def _open_s3(kind: Any, root: str, options: dict[str, Any], watch: Watch) -> Any:
    """With the user's credentials, or without any if they have none that work: the bucket may be public."""
    config = {"max_pool_connections": 64, "retries": {"total_max_attempts": 1}}  # The caller tries again.
    options = options | {"config_kwargs": config | options.get("config_kwargs", {})}
    files = kind(**options)
    try:
        _ask(files, "cat_file", watch, posixpath.join(root, MANIFEST_NAME), start=0, end=1)
    except Exception as error:
        if "anon" in options or explain(error).remedy != REFUSED:
            raise
        return kind(**options, anon=True)
    return files


def _ask(files: Any, method: str, watch: Watch, path: str, **part: int) -> Any:
    """fsspec's asynchronous interface has the same names after an underscore, and can be cancelled."""
    if files.async_impl and files.loop is event_loop():
        return watch.run(getattr(files, f"_{method}")(path, **part))
    return watch.call(getattr(files, method), path, **part)
