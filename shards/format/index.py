"""A split's index: where each sample's bytes are, and its label.

It is a safetensors file with one row per sample, in the order of the shards and of the samples in them.
A sample's *record* runs from the end of the record before it (or the start of the shard) to `end`.
The records of a shard cover every byte of it, so checking them as they are read checks the shard.
"""

import json
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from tdma_scale.files import ordinary_mode
from tdma_scale.shards.format.manifest import FORMAT

_DTYPES = {"I32": "<i4", "I64": "<i8", "U32": "<u4"}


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


def save_index(path: Path, index: Index, origins: Origins) -> None:
    columns = {column.name: getattr(index, column.name) for column in fields(index)}
    paths = "\0".join(origins.paths).encode("utf-8", "surrogateescape")
    columns |= {"path": np.frombuffer(paths, np.uint8), "digest": origins.digests}
    # One key, because safetensors orders several at random and equal datasets should have equal checksums.
    with ordinary_mode(path):
        save_file(columns, path, metadata={"format": f"{FORMAT}.index/1"})


def load_index(path: Path) -> Index:
    """Map the columns into memory, so that the processes of a node share one copy."""
    stored = np.asarray(np.memmap(path, mode="c"))
    # A safetensors file is the header's length, the header, and the tensors' bytes.
    body = 8 + int.from_bytes(stored[:8].tobytes(), "little")
    header = json.loads(stored[8:body].tobytes())
    columns = {}
    for column in fields(Index):
        entry = header[column.name]
        start, end = entry["data_offsets"]
        columns[column.name] = stored[body + start : body + end].view(_DTYPES[entry["dtype"]])
    return Index(**columns)


def load_origins(path: Path) -> Origins:
    with safe_open(path, "numpy") as stored:
        paths = stored.get_tensor("path").tobytes().decode("utf-8", "surrogateescape")
        return Origins(paths.split("\0"), stored.get_tensor("digest"))
