"""From tars, written or adopted, to a split's index and its entry in the manifest."""

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tdma_scale.errors import DatasetError
from tdma_scale.shards.format.index import Index, Origins, save_index
from tdma_scale.shards.format.manifest import Split, StoredFile
from tdma_scale.shards.sources.samples import itemise

_BLOCK = 1 << 20
_ROW = np.dtype([("offset", "i8"), ("size", "i4"), ("end", "i8"), ("digest", "u8")])


@dataclass
class Contents:
    """The images in one tar, in order."""

    rows: list[tuple[int, int, int, int]] = field(default_factory=list)  # as in _ROW
    origins: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    shapes: set[tuple[int, int]] = field(default_factory=set)
    unreadable: dict[str, str] = field(default_factory=dict)  # origin: why


@dataclass(frozen=True)
class Shard:
    """A tar's contents with its checksums."""

    path: Path
    bytes: int
    sha256: str
    rows: NDArray[np.void]
    crc32: NDArray[np.uint32]
    origins: list[str]
    labels: list[str]
    shapes: set[tuple[int, int]]
    unreadable: dict[str, str]


def seal(path: Path, contents: Contents) -> Shard:
    """Checksum a finished tar, and each of its records."""
    size = path.stat().st_size
    rows = np.array(contents.rows, _ROW)
    rows["end"][-1:] = size
    whole, crcs, position = hashlib.sha256(), [], 0
    with path.open("rb") as file:
        for end in rows["end"].tolist():
            crc = 0
            for start in range(position, end, _BLOCK):
                block = file.read(min(_BLOCK, end - start))
                crc = zlib.crc32(block, crc)
                whole.update(block)
            crcs.append(crc)
            position = end
    return Shard(
        path,
        size,
        whole.hexdigest(),
        rows,
        np.array(crcs, np.uint32),
        contents.origins,
        contents.labels,
        contents.shapes,
        contents.unreadable,
    )


def usable_shards(split: str, shards: Sequence[Shard], skipped: Mapping[str, str]) -> list[Shard]:
    """The shards that hold an image."""
    usable = [shard for shard in shards if shard.origins]
    if not usable:
        raise DatasetError(f"The split {split!r} has no image that can be used.\n{itemise(skipped)}".strip())
    return usable


def write_index(
    folder: Path,
    split: str,
    shards: Sequence[Shard],
    paths: Sequence[str],
    numbers: Mapping[str, int],
    classes: int,
    skipped: dict[str, str],
) -> Split:
    """Write the index of `shards` into `folder`. `paths` is where the manifest will find each of them."""
    labels = np.array([numbers[label] for shard in shards for label in shard.labels], np.int32)
    rows = np.concatenate([shard.rows for shard in shards])
    index = Index(
        shard=np.repeat(np.arange(len(shards), dtype=np.int32), [len(shard.rows) for shard in shards]),
        offset=rows["offset"].copy(),
        size=rows["size"].copy(),
        end=rows["end"].copy(),
        crc32=np.concatenate([shard.crc32 for shard in shards]),
        label=labels,
    )
    file = folder / f"{split}.index.safetensors"
    origins = [origin for shard in shards for origin in shard.origins]
    save_index(file, index, Origins(origins, rows["digest"].copy()))
    with file.open("rb") as stored:
        checksum = hashlib.file_digest(stored, "sha256").hexdigest()
    shapes = set().union(*(shard.shapes for shard in shards))
    return Split(
        class_counts=np.bincount(labels, minlength=classes).tolist(),
        index=StoredFile(file.name, file.stat().st_size, checksum),
        shards=[
            StoredFile(path, shard.bytes, shard.sha256) for path, shard in zip(paths, shards, strict=True)
        ],
        image_shape=list(shapes.pop()) if len(shapes) == 1 else None,
        skipped=dict(sorted(skipped.items())),
    )
