"""Every route to the augmented loss gives the direct formula's value and gradients."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from tdma_scale import TextAugment
from tdma_scale.kernels import loss_op
from tests.kernels.cases import DEVICE, DTYPES, Case, assert_close, needs_gpu


def parts(classes, width, text_dim, draws, backend, shared_bank=False):
    torch.manual_seed(0)
    bank = torch.randn(1 if shared_bank else classes, 6, text_dim or width).expand(classes, -1, -1)
    projection = "learned" if text_dim else "identity"
    augment = TextAugment(bank, width, draws, projection=projection, strength=-1.5, seed=4, backend=backend)
    return augment.to(DEVICE), nn.Linear(width, classes).to(DEVICE)


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(
    ("classes", "width", "text_dim", "draws", "shared_bank"),
    [
        (7, 19, 11, 9, False),
        (33, 8, None, 4, False),
        (70, 40, 50, 1, False),
        (2100, 6, 5, 3, False),
        (5, 9, 7, 6, True),
    ],
)
def test_the_loss_is_the_mean_of_clean_and_augmented(classes, width, text_dim, draws, shared_bank, backend):
    augment, head = parts(classes, width, text_dim, draws, backend, shared_bank)
    features = torch.randn(13, width, device=DEVICE, requires_grad=True)
    labels = torch.randint(classes, (13,), device=DEVICE)
    twin, wide_head = copy.deepcopy(augment).double(), copy.deepcopy(head).double()
    twin.backend, wide = "reference", features.detach().double().requires_grad_()
    logits = wide_head(twin(wide, labels)).flatten(0, 1)
    exact = (
        cross_entropy(wide_head(wide), labels) + cross_entropy(logits, labels.repeat_interleave(draws))
    ) / 2
    ours = augment.loss(features, labels, head)
    assert_close(ours, exact, torch.float32)
    gradients = torch.autograd.grad(3 * ours, [features, *head.parameters(), *augment.parameters()])
    wanted = torch.autograd.grad(3 * exact, [wide, *wide_head.parameters(), *twin.parameters()])
    for gradient, value in zip(gradients, wanted, strict=True):
        assert_close(gradient, value, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("averaged", [True, False])
def test_the_fused_cross_entropy_with_soft_targets(dtype, averaged, monkeypatch):
    monkeypatch.setattr(loss_op, "_MIN_CHUNK_BYTES", 1)  # several chunks
    case = Case(10, 5, 21, 9, dtype)
    target = torch.randn(10, 21, device=DEVICE).mul(3).softmax(1)
    weights = torch.full((10,), 0.1, device=DEVICE) if averaged else torch.rand(10, device=DEVICE)
    exact = (-(target[:, None] * case.formula().log_softmax(2)).sum(2).mean(1) * weights).sum()
    if averaged:
        ours = loss_op.mean_loss(*case.leaves, target, case.sampling)
    else:
        ours = (loss_op.row_losses(*case.leaves, target, case.sampling) * weights).sum()
    assert_close(ours, exact, dtype)
    for gradient, wanted in zip(
        torch.autograd.grad(ours, case.leaves), torch.autograd.grad(exact, case.exact), strict=True
    ):
        assert_close(gradient, wanted, dtype)


@pytest.mark.parametrize("route", ["triton", "reference", "compiled"])
@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("width", "text_dim", "draws"), [(19, 11, 9), (3, 50, 1)], ids=["folded", "apart"])
def test_row_losses_are_the_loss_on_the_augmented_features(width, text_dim, draws, fused, route):
    augment, head = parts(7, width, text_dim, draws, "triton" if route == "triton" else "reference")
    features, labels = torch.randn(5, width, device=DEVICE), torch.randint(7, (5,), device=DEVICE)
    keys = {"seed": torch.tensor(9), "positions": torch.arange(5, device=DEVICE) * 7}
    target, upstream = torch.randn(5, 7, device=DEVICE).softmax(1), torch.rand(5, device=DEVICE)

    def loss(logits):
        return -(target[:, None] * logits.log_softmax(2)).sum(2)

    def rows():
        given = {"distribution": target} if fused else {"loss": loss}
        return augment.augmented_losses(head(features), head.weight, labels, **keys, **given)

    torch.compiler.reset()
    ours = (torch.compile(rows, fullgraph=True, backend="eager") if route == "compiled" else rows)()
    direct = loss(head(augment.augmented_features(features, labels, **keys))).mean(1)
    leaves = [*head.parameters(), augment.projection]
    torch.testing.assert_close(*((one, torch.autograd.grad(one, leaves, upstream)) for one in (ours, direct)))


def test_training_through_triton_ends_at_the_reference_weights():
    ends = []
    for backend in ("triton", "reference"):
        augment, head = parts(5, 12, 7, 4, backend)
        backbone = nn.Linear(6, 12).to(DEVICE)
        weights = [*backbone.parameters(), *head.parameters(), *augment.parameters()]
        start, optimizer = augment.projection.detach().clone(), torch.optim.SGD(weights, 0.3, momentum=0.9)
        for step in range(12):
            inputs, labels = torch.randn(8, 6).to(DEVICE), torch.randint(5, (8,)).to(DEVICE)
            keys = {"seed": torch.tensor(1), "positions": torch.arange(8, device=DEVICE) + 8 * step}
            logits, target = head(backbone(inputs).relu()), 0.02 + 0.9 * torch.eye(5, device=DEVICE)[labels]
            augment.augmented_losses(
                logits, head.weight, labels, **keys, distribution=target
            ).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert (augment.projection - start).abs().max() > 0.05
        ends.append(weights)
    torch.testing.assert_close(*ends, atol=1e-5, rtol=0)


@needs_gpu
def test_each_replay_of_a_cuda_graph_draws_afresh():
    features, labels = torch.zeros(4, 16, device=DEVICE), torch.zeros(4, dtype=torch.int64, device=DEVICE)
    for seed in (None, 1):
        augment = TextAugment(torch.randn(3, 50, 16), 16, 8, seed=seed).to(DEVICE).requires_grad_(False)
        augment(features, labels)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = augment(features, labels)
        graph.replay()
        first = out.clone()
        graph.replay()
        assert not torch.equal(first, out)
