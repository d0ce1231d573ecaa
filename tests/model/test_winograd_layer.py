"""The layer through which the small nets use Winograd's convolution."""

import pytest
import torch
from torch.nn.functional import conv2d

from tdma_scale.methods.stages.lora import add_lora
from tdma_scale.model.backbones.small_nets import ConvNet, WinogradConv2d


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
