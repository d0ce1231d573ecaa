"""From tars, written or adopted, to a split's index and its entry in the manifest."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tdma_scale.errors import DatasetError
from tdma_scale.shards.format.index import Index, Origins, index_bytes
from tdma_scale.shards.format.manifest import Split, StoredFile
from tdma_scale.shards.near_copies import FINGERPRINT, clusters, renumbered, with_groups
from tdma_scale.shards.sources.samples import Sample, itemise, some
from tdma_scale.shards.write.checking import CheckedImage

_BLOCK = 1 << 20
_ROW = np.dtype([("offset", "i8"), ("size", "i4"), ("end", "i8"), ("digest", "u8")])


@dataclass
class Contents:
    """The images in one tar, in order."""

    rows: list[tuple[int, int, int, int]] = field(default_factory=list)  # as in _ROW
    origins: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    shapes: set[tuple[int, int]] = field(default_factory=set)
    groups: list[str] = field(default_factory=list)
    fingerprints: bytearray = field(default_factory=bytearray)
    clipped: list[str] = field(default_factory=list)  # origins
    unreadable: dict[str, str] = field(default_factory=dict)  # origin: why

    def add(self, sample: Sample, image: CheckedImage, offset: int, end: int) -> None:
        self.rows.append((offset, len(image.data), end, image.digest))
        self.origins.append(sample.origin)
        self.labels.append(sample.label)
        self.groups.append(sample.group)
        self.shapes.add(image.shape)
        self.fingerprints += image.fingerprint
        if image.clipped:
            self.clipped.append(sample.origin)


@dataclass(frozen=True)
class Shard:
    """A tar's contents with its checksums."""

    path: Path
    bytes: int
    sha256: str
    rows: NDArray[np.void]
    crc32: NDArray[np.uint32]
    contents: Contents  # without its rows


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
    return Shard(path, size, whole.hexdigest(), rows, np.array(crcs, np.uint32), replace(contents, rows=[]))


def usable_shards(split: str, shards: Sequence[Shard], skipped: Mapping[str, str]) -> list[Shard]:
    """The shards that hold an image."""
    usable = [shard for shard in shards if len(shard.rows)]
    if not usable:
        raise DatasetError(f"The split {split!r} has no image that can be used.\n{itemise(skipped)}".strip())
    return usable


def remark_on_clipped(shards: Iterable[Shard], remark: Callable[[str], None]) -> None:
    if clipped := sorted(origin for shard in shards for origin in shard.contents.clipped):
        remark(
            f"Images of more than 8 bits that come out all black or all white: {len(clipped):,} "
            f"({some(clipped)}). Check that they are on the same scale as the others."
        )


def write_index(
    folder: Path,
    split: str,
    shards: Sequence[Shard],
    paths: Sequence[str],
    numbers: Mapping[str, int],
    class_ids: Sequence[str],
    skipped: dict[str, str],
    *,
    clustered: bool = False,
) -> Split:
    """Write the index of `shards` into `folder`. `paths` is where the manifest will find each of them.

    `clustered` says that every image has a group, and that the groups hold the near-copies already.
    """
    parts = [shard.contents for shard in shards]
    labels = np.array([numbers[label] for part in parts for label in part.labels], np.int32)
    rows = np.concatenate([shard.rows for shard in shards])
    index = Index(
        shard=np.repeat(np.arange(len(shards), dtype=np.int32), [len(shard.rows) for shard in shards]),
        offset=rows["offset"].copy(),
        size=rows["size"].copy(),
        end=rows["end"].copy(),
        crc32=np.concatenate([shard.crc32 for shard in shards]),
        label=labels,
    )
    digests, names = rows["digest"].copy(), [name for part in parts for name in part.groups]
    fingerprints = np.frombuffer(b"".join(part.fingerprints for part in parts), FINGERPRINT)
    groups = renumbered(np.array(names)) if clustered else with_groups(clusters(digests, fingerprints), names)
    origins = [origin for part in parts for origin in part.origins]
    stored = index_bytes(index, Origins(origins, digests, groups.astype(np.int32), fingerprints), class_ids)
    file = folder / f"{split}.index.safetensors"
    file.write_bytes(stored)
    shapes = set().union(*(part.shapes for part in parts))
    return Split(
        class_counts=np.bincount(labels, minlength=len(class_ids)).tolist(),
        index=StoredFile(file.name, len(stored), hashlib.sha256(stored).hexdigest()),
        shards=[
            StoredFile(path, shard.bytes, shard.sha256) for path, shard in zip(paths, shards, strict=True)
        ],
        image_shape=list(shapes.pop()) if len(shapes) == 1 else None,
        skipped=dict(sorted(skipped.items())),
    )
