"""The Δ bank: built once, by one process, and read from a cache ever after.

Importing this module does not import torch, and reading a built bank imports no encoder's library.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock, Timeout

from tdma_scale.files import cache_folder
from tdma_scale.terminal import remarks
from tdma_scale.text.encoder_name import EncoderName, parse_encoder
from tdma_scale.text.prompts import Prompts, check_prompts

if TYPE_CHECKING:
    import torch

__all__ = ["Bank", "bank_path", "check_prompts", "load_bank"]

FORMAT = "tdma_scale.bank"
VERSION = 1  # part of the key: raise it when the same arguments would give other tensors


@dataclass(frozen=True, eq=False)
class Bank:
    deltas: torch.Tensor  # [classes, variants, text_dim]: e(variant prompt) − e(plain prompt)
    class_embeddings: torch.Tensor  # [classes, text_dim]: the plain prompts, averaged over templates
    attribute_embeddings: torch.Tensor  # [attributes, text_dim]: the attribute's words alone
    variant_attributes: torch.Tensor  # [variants], int64: each variant's index in `attributes`
    templates: tuple[str, ...]
    attributes: tuple[str, ...]
    path: Path


def load_bank(
    class_texts: Sequence[str],
    *,
    encoder: str = "clip",
    templates: str | Sequence[str] = "default",
    attributes: str | Sequence[str] = "default",
    cache_dir: str | Path | None = None,
    device: torch.device | str | None = None,
    show_progress: bool = True,
) -> Bank:
    """Read the bank from the cache, building it first if need be.

    The encoder runs on `device` and the tensors are returned there. With None, the encoder runs
    on a GPU if there is one, and the tensors stay on the CPU.
    """
    prompts, name = check_prompts(class_texts, templates, attributes), parse_encoder(encoder)
    path = _path(prompts, name, cache_dir)
    header = {"format": FORMAT, "version": str(VERSION), "key": path.stem}

    import torch

    from tdma_scale.text.bank_file import read_bank, write_bank

    tensors = read_bank(path, header)
    if tensors is None:
        with _sole_builder(path, show_progress):
            tensors = read_bank(path, header)  # whoever held the lock may have built it
            if tensors is None:
                tensors = _build(prompts, name, device, show_progress)
                write_bank(path, tensors, header, prompts, str(name))
    tensors["variant_attributes"] = torch.arange(prompts.variants) % max(1, len(prompts.attributes))
    if device is not None and torch.device(device).type != "cpu":  # a move to "cpu:0" would copy
        tensors = {field: tensor.to(device) for field, tensor in tensors.items()}
    return Bank(**tensors, templates=prompts.templates, attributes=prompts.attributes, path=path)


def bank_path(
    class_texts: Sequence[str],
    *,
    encoder: str = "clip",
    templates: str | Sequence[str] = "default",
    attributes: str | Sequence[str] = "default",
    cache_dir: str | Path | None = None,
) -> Path:
    """Where `load_bank` keeps, or will keep, this bank."""
    return _path(check_prompts(class_texts, templates, attributes), parse_encoder(encoder), cache_dir)


def _path(prompts: Prompts, name: EncoderName, cache_dir: str | Path | None) -> Path:
    key = hashlib.sha256(json.dumps([VERSION, name.identity(), *astuple(prompts)]).encode()).hexdigest()
    folder = Path(cache_dir, "banks").expanduser() if cache_dir else cache_folder("banks")
    return folder / f"{key[:32]}.safetensors"


@contextmanager
def _sole_builder(path: Path, show_progress: bool) -> Iterator[None]:
    """Wait for the bank's lock, which the operating system frees when its holder dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        if show_progress:
            remarks.print(f"Waiting for the process that is building the Δ bank {path}")
        lock.acquire(poll_interval=0.25)
    try:
        yield
    finally:
        lock.release()


def _build(
    prompts: Prompts, name: EncoderName, device: torch.device | str | None, show_progress: bool
) -> dict[str, torch.Tensor]:
    import torch

    from tdma_scale.text.build import build_tensors
    from tdma_scale.text.load_encoder import load_encoder

    if show_progress:
        remarks.print(f"Loading the text encoder {name}")
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    return build_tensors(prompts, load_encoder(name, torch.device(device)), show_progress)
