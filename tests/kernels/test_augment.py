"""The kernels against the formula in float64: in Triton's interpreter, or on a GPU where there is one."""

import pytest
import torch
import triton
import triton.language as tl

from tdma_scale import augment_features
from tdma_scale.kernels import loss_op, op
from tdma_scale.kernels.draws import draw, philox
from tests.kernels.cases import DEVICE, DTYPES, Case, assert_close, needs_gpu, needs_memory

# batch, draws, width, text_dim
SHAPES = [(1, 1, 1, 1), (3, 5, 17, 33), (37, 7, 130, 70), (2, 70, 65, 129), (53, 21, 16, 16)]


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("learned", [True, False])
@pytest.mark.parametrize(("batch", "draws", "width", "text_dim"), SHAPES)
def test_output_and_gradients(batch, draws, width, text_dim, learned, dtype, backend):
    case = Case(batch, draws, width, text_dim if learned else None, dtype)
    ours, exact = case.augment(backend), case.formula()
    assert ours.dtype == dtype
    assert_close(ours, exact, dtype)
    upstream = torch.randn_like(ours)
    gradients = torch.autograd.grad(ours, case.leaves, upstream)
    for gradient, wanted in zip(
        gradients, torch.autograd.grad(exact, case.exact, upstream.double()), strict=True
    ):
        assert_close(gradient, wanted, dtype)


def test_any_stride():
    case = Case(9, 4, 20, 12, torch.float32)
    plain = case.augment("triton")
    wanted = torch.autograd.grad(plain.sum(), case.leaves)
    case.bank = case.bank.permute(2, 0, 1).contiguous().permute(1, 2, 0)
    case.labels = case.labels.repeat_interleave(2)[::2]
    case.leaves = [leaf.detach().T.repeat_interleave(2, 1)[:, ::2].T.requires_grad_() for leaf in case.leaves]
    strided = case.augment("triton")
    torch.testing.assert_close(strided, plain)
    torch.testing.assert_close(torch.autograd.grad(strided.sum(), case.leaves), wanted)


def test_the_backward_is_deterministic():
    case = Case(64, 20, 48, 40, torch.float32)
    upstream = torch.randn(64, 20, 48, device=DEVICE)
    one, other = (torch.autograd.grad(case.augment("triton"), case.leaves, upstream) for _ in range(2))
    assert all(map(torch.equal, one, other))


def _philox_words(seed, counters, out):
    low, high = tl.load(counters).to(tl.uint32), tl.load(counters + 1).to(tl.uint32)
    words = tl.philox(tl.load(seed), low, high, high, low)
    for index in tl.static_range(4):
        tl.store(out + index, words[index].to(tl.int64) & 0xFFFFFFFF)


@pytest.mark.parametrize("seed", [0, 7, 2**40 + 3, -5])
def test_philox_is_tritons_bit_for_bit(seed):
    seed, counters = torch.tensor(seed, device=DEVICE), torch.tensor([2**32 - 1, 12345], device=DEVICE)
    out = torch.zeros(4, dtype=torch.int64, device=DEVICE)
    triton.jit(_philox_words)[(1,)](seed, counters, out)
    assert torch.stack(philox(seed, *counters, *counters.flip(0))).tolist() == out.tolist()


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_alpha_is_a_normal_clamped_at_a_tenth_and_variants_are_uniform(backend):
    # Every Δ is (1, its own number), so the output shows both draws.
    bank = torch.stack([torch.ones(7), torch.arange(7.0)], 1)[None].to(DEVICE)
    zeros = torch.zeros(200, 2, device=DEVICE)
    seed = torch.tensor(11, device=DEVICE)
    out = (
        augment_features(zeros, zeros[:, 0].long(), bank, None, seed, 40, backend)
        .flatten(0, 1)
        .cpu()
        .double()
    )
    alpha, variants = out[:, 0], (out[:, 1] / out[:, 0]).round().long()
    clamped = alpha < 0.1 + 1e-7
    assert alpha.min() == pytest.approx(0.1)
    # Each bound is passed by chance once in a thousand times.
    normal, draws = torch.special.ndtr, len(alpha)
    share = normal(alpha.min())
    assert abs(clamped.double().mean() - share) < 3.3 * (share * (1 - share) / draws) ** 0.5
    tail = (normal(alpha[~clamped].sort().values) - share) / (1 - share)
    assert (tail - torch.linspace(0, 1, len(tail))).abs().max() < 1.95 / len(tail) ** 0.5  # Kolmogorov's test
    assert ((variants.bincount() - draws / 7) ** 2 / (draws / 7)).sum() < 22.5  # χ² with 6 degrees
    assert abs(torch.stack([alpha, variants]).corrcoef()[0, 1]) < 3.3 / draws**0.5


def test_a_row_draws_by_its_position_alone():
    seed, positions = torch.tensor(3), torch.tensor([5, 2**40, 9, 2**40 + 2**32])
    whole, part = draw(seed, positions, 100, 8), draw(seed, positions[[2, 0]], 100, 8)
    assert all(torch.equal(all_rows[[2, 0]], some) for all_rows, some in zip(whole, part, strict=True))
    assert len({tuple(row) for row in whole[0].tolist()}) == 4
    assert not torch.equal(draw(seed + 1, positions, 100, 8)[0], whole[0])


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("label", [-1, 5, 2**40])
def test_a_label_outside_the_bank_is_refused(label, backend):
    labels = torch.tensor([0, label])
    with pytest.raises(ValueError, match=f"Label {label} is outside the bank, which has 5 classes"):
        augment_features(torch.zeros(2, 4), labels, torch.zeros(5, 3, 4), None, torch.tensor(0), 2, backend)


def test_the_kernel_reads_nothing_for_a_bad_label():
    case = Case(3, 2, 8, 4, torch.float32)
    case.labels[1] = 2**40
    out = op.fused_augment(*case.leaves, *case.sampling)[0]
    assert out.isnan().all((1, 2)).tolist() == [False, True, False]


@pytest.mark.parametrize("text_dim", [None, 6])
def test_opcheck(text_dim):
    case = Case(3, 2, 16, text_dim, torch.float32)
    features, projection = case.leaves[0], case.leaves[1] if text_dim else None
    torch.library.opcheck(op.fused_augment, (features, projection, *case.sampling))
    if text_dim:
        target = torch.rand(3, 16, device=DEVICE).softmax(1)
        for operator in (loss_op.fused_row_losses, loss_op.fused_mean_loss):
            torch.library.opcheck(operator, (features, projection, target, *case.sampling))


@needs_gpu
@needs_memory
def test_a_bank_of_more_than_2_to_the_31_elements():
    bank = torch.zeros(1100, 4000, 512, dtype=torch.float16, device=DEVICE)
    bank[-1] = torch.randn(4000, 512, device=DEVICE)
    case = Case(8, 30, 64, 512, torch.float16)
    case.bank, case.labels = bank, torch.full_like(case.labels, 1099)
    ours, exact = case.augment("triton"), case.formula()
    assert_close(ours, exact, torch.float16)
    gradient, wanted = (
        torch.autograd.grad(ours.sum(), case.leaves)[1],
        torch.autograd.grad(exact.sum(), case.exact)[1],
    )
    assert_close(gradient, wanted, torch.float16)


@needs_memory
def test_offsets_past_2_to_the_31():
    """A far stride into untouched memory does what a huge bank does, at no cost."""
    case = Case(4, 3, 8, 8, torch.float16)
    storage = torch.empty(2**31 + 2**20, dtype=torch.float16, device=DEVICE)
    case.bank = storage.as_strided(case.bank.shape, (2**31 // 4 + 64, 8, 1)).copy_(case.bank)
    case.labels[:] = 4
    assert_close(case.augment("triton"), case.formula(), torch.float16)
