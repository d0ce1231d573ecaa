"""A CPU's short cuts give what plain PyTorch gives."""

import pytest
import torch
from torch import nn

from tdma_scale.kernels.cpu.linear import linear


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
