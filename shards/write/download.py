"""Downloads CIFAR from its authors' site and shards it."""

import hashlib
import http.client
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.format.manifest import Manifest
from tdma_scale.shards.write.sharding import shard_dataset
from tdma_scale.shards.write.staging import writing_in

if TYPE_CHECKING:
    from rich.progress import Progress

_TIMEOUT = 30  # seconds of silence
_MEGABYTE = 1_000_000
_LARGEST_MEGABYTES = 400  # either archive has about 170


@dataclass(frozen=True)
class Archive:
    url: str
    md5: str  # the checksum that the authors publish


ARCHIVES = {
    "cifar10": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz", "c58f30108f718f92721af3b95e74349a"
    ),
    "cifar100": Archive(
        "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz", "eb9058c3a382ffc7106e4002c42a8d85"
    ),
}


def download_cifar(
    name: str, dataset: Path, imbalance_factor: float | None = None, *, progress: "Progress | None" = None
) -> Manifest:
    """Write the standard long-tail subset of `cifar10` or `cifar100`, and its test split, to `dataset`."""
    if name not in ARCHIVES:
        raise UserError(f"There is no download called {name!r}. There are: {', '.join(ARCHIVES)}.")
    archive = ARCHIVES[name]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, archive.url.rpartition("/")[2])
        option = "" if imbalance_factor is None else f" --imbalance-factor {imbalance_factor:g}"
        remedy = f"Try again, or fetch it another way and run: tdma-scale shard {file.name} {dataset}{option}"
        try:
            with writing_in(Path(scratch).parent):
                md5 = _fetch(archive.url, file, progress)
        except (OSError, http.client.HTTPException) as error:
            raise DatasetError(f"Could not download {archive.url} ({error}). {remedy}") from error
        if md5 != archive.md5:
            raise DatasetError(f"{archive.url} arrived cut short or altered: its checksum is wrong. {remedy}")
        return shard_dataset(file, dataset, imbalance_factor=imbalance_factor, progress=progress)


def _fetch(url: str, file: Path, progress: "Progress | None") -> str:
    md5 = hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=_TIMEOUT) as reply, file.open("wb") as stored:
        total = -(-reply.length // _MEGABYTE) if reply.length else None
        task = (
            progress.add_task(f"Downloading {file.name} (MB)", total=total) if progress is not None else None
        )
        for _ in range(_LARGEST_MEGABYTES):
            if not (block := reply.read(_MEGABYTE)):
                break
            md5.update(block)
            stored.write(block)
            if progress is not None and task is not None:
                progress.advance(task)
    return md5.hexdigest()
