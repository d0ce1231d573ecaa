"""A split's index: where each sample's bytes are, and its label.

It is a safetensors file with one row per sample, in the order of the shards and of the samples in them.
A sample's *record* runs from the end of the record before it (or the start of the shard) to `end`.
The records of a shard cover every byte of it, so checking them as they are read checks the shard.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from tdma_scale.errors import DatasetError
from tdma_scale.shards.format.manifest import FORMAT, Manifest
from tdma_scale.shards.near_copies import FINGERPRINT, Fingerprints, clusters

_DTYPES = {"U8": "u1", "I32": "<i4", "I64": "<i8", "U32": "<u4", "U64": "<u8"}


@dataclass(frozen=True)
class Index:
    """What reading needs: 32 bytes a sample."""

    shard: NDArray[np.int32]  # position in the split's list of shards
    offset: NDArray[np.int64]  # where the image's bytes start in the tar
    size: NDArray[np.int32]  # how many they are
    end: NDArray[np.int64]  # where the record ends; for a shard's last sample, the shard's size
    crc32: NDArray[np.uint32]  # of the record
    label: NDArray[np.int32]

    def __len__(self) -> int:
        return len(self.label)


@dataclass(frozen=True)
class Origins:
    """Where each sample came from. Training never loads this."""

    paths: list[str]
    digests: NDArray[np.uint64]  # equal for identical images
    # Numbered from 0 in each split. Copies and images of one subject share a number, and belong in one fold.
    groups: NDArray[np.int32]
    fingerprints: Fingerprints | None  # an older index has none


def index_bytes(index: Index, origins: Origins, class_ids: Sequence[str]) -> bytes:
    assert origins.fingerprints is not None
    columns: dict[str, Any] = {column.name: getattr(index, column.name) for column in fields(index)}
    columns |= {
        "path": np.frombuffer("\0".join(origins.paths).encode("utf-8", "surrogateescape"), np.uint8),
        "digest": origins.digests,
        "group": origins.groups,
        "fingerprint": origins.fingerprints.view(np.uint8).reshape(len(index), -1),
        # Only as far as the labels go, so that classes which later splits add change nothing here.
        "class_ids": np.frombuffer(json.dumps(class_ids[: int(index.label.max()) + 1]).encode(), np.uint8),
    }
    # One key, because safetensors orders several at random and equal datasets should have equal checksums.
    return save(columns, metadata={"format": f"{FORMAT}.index/1"})


def load_index(path: Path, manifest: Manifest, split: str, where: str) -> Index:
    """The index of a split. It has a checksum and the manifest has none, so the manifest must fit it."""
    columns = _columns(path)
    index = Index(**{column.name: columns[column.name] for column in fields(Index)})
    class_ids = json.loads(columns["class_ids"].tobytes()) if "class_ids" in columns else []
    stored = manifest.split(split)
    last_rows = np.flatnonzero(np.diff(index.shard, append=-1))
    agreements = {
        "classes": [name.id for name in manifest.classes[: len(class_ids)]] == class_ids,
        "class counts": np.bincount(index.label, minlength=len(manifest.classes)).tolist()
        == stored.class_counts,
        "shards": index.end[last_rows].tolist() == [shard.bytes for shard in stored.shards],
    }
    for subject, agrees in agreements.items():
        if not agrees:
            raise DatasetError(
                f"The manifest of {where} is damaged: its list of {subject} does not fit "
                f"{stored.index.path}. Restore it, or shard the images again into a new folder."
            )
    return index


def load_origins(path: Path) -> Origins:
    columns = _columns(path)
    return Origins(
        columns["path"].tobytes().decode("utf-8", "surrogateescape").split("\0"),
        columns["digest"],
        columns["group"] if "group" in columns else clusters(columns["digest"]).astype(np.int32),
        columns["fingerprint"].view(FINGERPRINT) if "fingerprint" in columns else None,
    )


def load_labels(path: Path) -> NDArray[np.int32]:
    return _columns(path)["label"]


def _columns(path: Path) -> dict[str, NDArray[Any]]:
    """Mapped into memory, so that the processes of a node share one copy. safetensors would make one each."""
    stored = np.asarray(np.memmap(path, mode="c"))
    # A safetensors file is the header's length, the header, and the tensors' bytes.
    body = 8 + int.from_bytes(stored[:8].tobytes(), "little")
    return {
        name: stored[body:][slice(*entry["data_offsets"])].view(_DTYPES[entry["dtype"]])
        for name, entry in json.loads(stored[8:body].tobytes()).items()
        if name != "__metadata__"
    }
