from pathlib import Path

import pytest
import torch

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.methods.augmentations.controls import POOL_SIZE
from tdma_scale.text.bank import Bank


def select_deltas(bank, kind, seed):
    return register.augmentation.find(kind, "augment").build({}, bank=bank, seed=seed)


def make_bank(classes, variants):
    """Every Δ holds its class in its first element and its variant in its second."""
    generator = torch.Generator().manual_seed(0)
    deltas = torch.randn(classes, variants, 16, generator=generator)
    deltas[..., 0] = torch.arange(classes)[:, None]
    deltas[..., 1] = torch.arange(variants)
    words = torch.randn(variants, 16, generator=generator)
    return Bank(deltas, deltas[:, 0], words, torch.arange(variants), ("{}",), ("red",) * variants, Path())


def test_text_and_direct_are_the_banks_own_tensors():
    bank = make_bank(3, 5)
    assert select_deltas(bank, "text", 0) is bank.deltas
    assert torch.equal(select_deltas(bank, "direct", 0)[2], bank.attribute_embeddings)


@pytest.mark.parametrize("kind", ["noise", "direct", "shuffled"])
def test_every_class_draws_from_the_same_pool(kind):
    pool = select_deltas(make_bank(3, 5), kind, 0)
    assert (pool.shape[0], pool.shape[2], pool.stride(0)) == (3, 16, 0)


def test_noise_is_centred_and_as_long_as_the_deltas():
    bank = make_bank(10, 20)
    noise = select_deltas(bank, "noise", 0)[0]
    assert len(noise) == POOL_SIZE
    assert noise.square().mean().item() == pytest.approx(bank.deltas.square().mean().item(), rel=0.02)
    assert noise.mean(0).abs().max() < 0.06 * noise.std()


@pytest.mark.parametrize(("classes", "variants"), [(2, 7), (10, 1000)])
def test_shuffled_holds_distinct_real_deltas_of_all_classes_evenly(classes, variants):
    bank = make_bank(classes, variants)
    pool = select_deltas(bank, "shuffled", 0)[0]
    assert len(pool.unique(dim=0)) == len(pool) == min(POOL_SIZE, classes * variants)
    assert torch.equal(pool, bank.deltas[pool[:, 0].long(), pool[:, 1].long()])
    assert pool[:, 0].long().bincount().tolist() == pytest.approx([len(pool) / classes] * classes, rel=0.15)


@pytest.mark.parametrize("kind", ["noise", "shuffled"])
def test_the_seed_alone_decides(kind):
    bank, state = make_bank(3, 5), torch.get_rng_state()
    assert torch.equal(select_deltas(bank, kind, 1), select_deltas(bank, kind, 1))
    assert not torch.equal(select_deltas(bank, kind, 1), select_deltas(bank, kind, 2))
    assert torch.equal(torch.get_rng_state(), state)


def test_an_unknown_kind_is_refused():
    with pytest.raises(UserError, match=r"Choose from: .*noise"):
        select_deltas(make_bank(2, 2), "random", 0)
