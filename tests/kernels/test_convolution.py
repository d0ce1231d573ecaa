"""Winograd's convolution against PyTorch's direct one."""

import pytest
import torch
from torch.nn.functional import conv2d

from tdma_scale.kernels.cpu.convolution import winograd_convolution
from tdma_scale.methods.stages.lora import add_lora
from tdma_scale.model.backbones.small_nets import ConvNet, WinogradConv2d


def with_gradients(convolve, maps, filters, upstream):
    maps, filters = maps.clone().requires_grad_(), filters.clone().requires_grad_()
    result = convolve(maps, filters)
    return result, *torch.autograd.grad(result, (maps, filters), upstream)


@pytest.mark.parametrize(("dtype", "limit"), [(torch.float64, 1e-13), (torch.float32, 2e-5)])
@pytest.mark.parametrize("seed", range(8))
def test_it_gives_the_direct_result_and_gradients(seed, dtype, limit):
    torch.manual_seed(seed)
    count, inputs, outputs = torch.randint(1, 70, (3,)).tolist()
    height, width = (4 * torch.randint(1, 5, (2,))).tolist()
    shapes = (count, inputs, height, width), (outputs, inputs, 3, 3), (count, outputs, height, width)
    layout = torch.channels_last if seed % 2 else torch.contiguous_format
    exact = [torch.randn(shape, dtype=torch.float64).contiguous(memory_format=layout) for shape in shapes]
    wanted = with_gradients(lambda maps, filters: conv2d(maps, filters, padding=1), *exact)
    found = with_gradients(winograd_convolution, *(one.to(dtype) for one in exact))
    assert found[0].is_contiguous(memory_format=torch.channels_last)
    for ours, direct in zip(found, wanted, strict=True):
        assert (ours - direct).norm() < limit * direct.norm()


@pytest.mark.parametrize(
    ("channels", "side", "training", "bf16", "direct"),
    [
        (64, 8, True, False, False),
        (64, 8, False, False, True),
        (64, 8, True, True, True),
        (64, 6, True, False, True),
        (64, 32, True, False, True),
        (32, 8, True, False, True),
    ],
)
def test_the_layer_takes_it_only_where_it_pays(channels, side, training, bf16, direct):
    layer, maps = (
        WinogradConv2d(channels, 5, 3, padding=1, bias=False).train(training),
        torch.randn(2, channels, side, side),
    )
    with torch.autocast("cpu", enabled=bf16):
        found, wanted = layer(maps), conv2d(maps, layer.weight, padding=1)
    assert found.grad_fn.name().startswith("Convolution") == direct
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def test_lora_adapts_the_layer():
    net = ConvNet(widths=(4, 8))
    add_lora(net, rank=2)
    assert sum(one.requires_grad for one in net.parameters()) == 4  # two factors for each convolution
