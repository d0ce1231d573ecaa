"""A CPU's short cuts give what plain PyTorch gives."""

import copy
import gc
import weakref

import pytest
import timm
import torch
from torch import nn

from tdma_scale.inference.freezing import frozen
from tdma_scale.kernels.cpu.linear import has_one_dnn, linear
from tdma_scale.model.backbones.small_nets import ConvNet, cifar_resnet18
from tdma_scale.model.encoding import encode

CPU = torch.device("cpu")


class Awkward(nn.Module):
    """Layers that are shared, read twice, or of a kind that cannot be fused."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, (3, 5), (2, 1), (1, 2)), nn.BatchNorm2d(8)
        self.shared, self.relu = nn.Conv2d(8, 8, 3, padding=2, dilation=2), nn.ReLU(inplace=True)
        self.rest = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
            nn.Conv2d(8, 8, 3, padding="same"),
            nn.Conv2d(8, 8, 3, padding=1, groups=4),
            nn.BatchNorm2d(8, affine=False),
            nn.MaxPool2d(2, ceil_mode=True),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 8, (3, 1), (1, 2), (1, 0)),
            nn.BatchNorm2d(8),
        )

    def forward(self, images):
        maps = self.first(images)
        maps = maps + self.relu(self.norm(maps))
        return self.rest(self.shared(self.relu(self.norm(self.shared(maps))))).flatten(1)


NETS = {
    "convnet": lambda: ConvNet([8, 16, 24, 32], residuals=[0, 1, 1]),
    "cifar resnet": cifar_resnet18,
    "resnet-d": lambda: timm.create_model("resnet14t", num_classes=0),
    "grouped": lambda: timm.create_model("resnet14t", num_classes=0, cardinality=4, base_width=8),
    "awkward": Awkward,
}


def with_statistics(net, images, spread):
    """No statistic is at its start. With a wide `spread`, some scales are negative."""
    for norm in net.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = None
            for parameter in norm.parameters():
                nn.init.normal_(parameter, 0.5, spread)
    net(images)
    return net.eval()


@pytest.mark.parametrize(("name", "spread"), [*((name, 0.5) for name in NETS), ("convnet", 0.1)])
@torch.no_grad()
def test_a_frozen_network_gives_the_same_features_and_leaves_its_source_alone(name, spread):
    torch.manual_seed(0)
    images = torch.randn(12, 3, 35, 29)
    net = with_statistics(NETS[name](), images, spread)
    before, exact = copy.deepcopy(net.state_dict()), copy.deepcopy(net).double()
    for dtype in (torch.float32, torch.bfloat16):
        fast = frozen(net, 32, CPU, dtype)
        assert (fast is not net) == has_one_dnn(CPU, dtype)
        for batch in (images, images[:3], images):  # small maps take another route in a small batch
            wanted = exact(batch.double())
            plain_error = (encode(net, batch, dtype) - wanted).norm()
            assert (encode(fast, batch, dtype) - wanted).norm() < 2 * plain_error + 1e-6 * wanted.norm()
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in net.parameters())


@pytest.mark.parametrize("name", ["convnet", "cifar resnet"])
@torch.no_grad()
def test_the_built_in_networks_run_without_their_norms_and_the_copy_is_freed_at_once(name):
    net = NETS[name]()
    gc.disable()
    try:
        parts = list(frozen(net, 32, CPU).modules())
        assert not any(isinstance(part, nn.BatchNorm2d | nn.MaxPool2d) for part in parts)
        convolutions = [weakref.ref(part) for part in parts if isinstance(part, nn.Conv2d)]
        del parts
        assert convolutions
        assert not any(reference() for reference in convolutions)
    finally:
        gc.enable()


class Branching(nn.Sequential):
    def forward(self, images):
        return super().forward(images) if images.mean() > 0 else images


class Aliasing(nn.Sequential):
    def forward(self, images):
        maps = other = super().forward(images)
        other += 1
        return maps


@pytest.mark.parametrize(("kind", "bias"), [(Branching, 0), (Aliasing, 0), (nn.Sequential, torch.nan)])
@torch.no_grad()
def test_a_network_that_rewriting_would_change_runs_as_it_is(kind, bias):
    net, images = kind(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU()), torch.rand(2, 3, 4, 4)
    net[0].bias[0] = bias
    fast = frozen(net, 4, CPU)
    torch.testing.assert_close(fast(images), net(images), equal_nan=True)


@pytest.mark.parametrize("layout", ["plain", "transposed", "with gaps"])
def test_the_product_and_its_first_and_second_gradients(layout):
    torch.manual_seed(0)
    rows, bias = torch.randn(130, 170), torch.randn(420)[::2]
    weight = {
        "plain": torch.randn(210, 170),
        "transposed": torch.randn(170, 210).T,
        "with gaps": torch.randn(210, 340)[:, ::2],
    }[layout]

    def results(product, dtype):
        leaves = [leaf.to(dtype).requires_grad_() for leaf in (rows.detach(), weight.detach(), bias.detach())]
        out = product(*leaves)
        first = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return out, *first, *torch.autograd.grad(first[0].square().sum(), leaves)

    pairs = results(linear, torch.float32), results(nn.functional.linear, torch.float64)
    for ours, exact in zip(*pairs, strict=True):
        assert (ours - exact).norm() < 1e-5 * exact.norm()
