"""What the kernel draws from: the bank's Δ, or a control that shows whether the text matters."""

from typing import Literal

import torch
from torch import Tensor

from tdma_scale.errors import UserError
from tdma_scale.text.bank import Bank

POOL_SIZE = 4096


def select_deltas(bank: Bank, kind: Literal["text", "noise", "direct", "shuffled"], seed: int) -> Tensor:
    """[classes, variants, text_dim], on the bank's device.

    A class can be read from its Δ, so any vectors that belong to one class give the label away: fixed
    noise would, and so would a one-to-one swap of classes. Every control is therefore one pool that all
    classes share, expanded with stride 0. Moving or casting the result copies the pool for each class.
    """
    if kind == "text":
        return bank.deltas
    rows = bank.deltas.flatten(0, 1)
    generator = torch.Generator().manual_seed(seed)
    pool: Tensor
    if kind == "noise":
        root_mean_square = rows.norm(dim=1).square().mean().div(rows.shape[1]).sqrt()
        pool = torch.randn(POOL_SIZE, rows.shape[1], generator=generator).to(rows) * root_mean_square
    elif kind == "shuffled":
        # A class's own Δ stay in the pool: leaving them out would tell the classes apart.
        pool = rows[torch.randperm(len(rows), generator=generator)[:POOL_SIZE]]
    elif kind == "direct":
        pool = bank.attribute_embeddings
    else:
        raise UserError(f"There is no augmentation {kind!r}. Choose text, noise, direct or shuffled.")
    return pool.expand(len(bank.deltas), -1, -1)
