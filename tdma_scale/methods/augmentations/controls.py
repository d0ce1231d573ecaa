"""Controls that show whether the text matters.

A class can be read from its Δ, so any vectors that belong to one class give the label away: fixed noise
would, and so would a one-to-one swap of classes. Every control is therefore one pool that all classes
share, expanded with stride 0.
"""

import torch
from torch import Tensor

from tdma_scale import register
from tdma_scale.text.bank import Bank

POOL_SIZE = 4096


@register.augmentation("noise")
def noise(bank: Bank, seed: int) -> Tensor:
    rows = bank.deltas.flatten(0, 1)
    root_mean_square = rows.norm(dim=1).square().mean().div(rows.shape[1]).sqrt()
    pool = torch.randn(POOL_SIZE, rows.shape[1], generator=torch.Generator().manual_seed(seed))
    return _for_all(bank, pool.to(rows) * root_mean_square)


@register.augmentation("shuffled")
def shuffled(bank: Bank, seed: int) -> Tensor:
    # A class's own Δ stay in the pool: leaving them out would tell the classes apart.
    rows = bank.deltas.flatten(0, 1)
    order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))
    return _for_all(bank, rows[order[:POOL_SIZE]])


@register.augmentation("direct")
def direct(bank: Bank) -> Tensor:
    return _for_all(bank, bank.attribute_embeddings)


def _for_all(bank: Bank, pool: Tensor) -> Tensor:
    return pool.expand(len(bank.deltas), -1, -1)
