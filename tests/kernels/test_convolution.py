"""Winograd's convolution against PyTorch's direct one."""

import pytest
import torch
from torch.nn.functional import conv2d

from tdma_scale.kernels.cpu.convolution import winograd_convolution, winograd_pays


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


def test_products_that_may_round_to_bfloat16_take_the_direct_way():
    assert winograd_pays(maps := torch.zeros(1, 64, 4, 4))
    matmul = torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        assert not winograd_pays(maps)
    finally:
        matmul.fp32_precision = before
