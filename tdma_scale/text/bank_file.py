"""A bank on disk: a safetensors file that knows its own key and checksum."""

import json
import shutil
import zlib
from dataclasses import asdict
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from tdma_scale.files import PARTIAL_SUFFIX, flush_to_disk, ordinary_mode
from tdma_scale.text.prompts import Prompts


def write_bank(
    path: Path, tensors: dict[str, Tensor], header: dict[str, str], prompts: Prompts, encoder: str
) -> None:
    """The caller holds the bank's lock. `read_bank` demands `header`; the texts are for people to read."""
    texts = {name: json.dumps(entries) for name, entries in asdict(prompts).items()}
    # safetensors writes under a temporary name of its own, so a killed writer's litter is kept in a folder.
    scratch = path.with_name(f".{path.stem}{PARTIAL_SUFFIX}")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        written = scratch / path.name
        with ordinary_mode(written):
            save_file(tensors, written, header | texts | {"encoder": encoder, "crc32": _checksum(tensors)})
        flush_to_disk(written)
        written.replace(path)
    except SafetensorError as error:
        raise OSError(f"Cannot write the Δ bank {path}: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def read_bank(path: Path, header: dict[str, str]) -> dict[str, Tensor] | None:
    """The file's tensors, mapped into memory, or None if it is absent, damaged or another bank's."""
    try:
        with safe_open(path, "pt") as file:
            stored = file.metadata() or {}
            if not header.items() <= stored.items():
                return None
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    except (FileNotFoundError, SafetensorError):
        return None
    return tensors if stored.get("crc32") == _checksum(tensors) else None


def _checksum(tensors: dict[str, Tensor]) -> str:
    crc = 0
    for name, tensor in sorted(tensors.items()):
        crc = zlib.crc32(f"{name} {tensor.dtype} {list(tensor.shape)}".encode(), crc)
        crc = zlib.crc32(tensor.numpy().data, crc)
    return f"{crc:08x}"
