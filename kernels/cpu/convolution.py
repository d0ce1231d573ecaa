"""A 3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray, 2016), which PyTorch lacks on x86 CPUs.

A tile of 4×4 outputs takes 36 products for each pair of channels, where the direct way takes 144. All steps
are matrix products, so autograd gives the backward pass the same saving.
"""

from functools import cache

import torch
from torch import Tensor

from tdma_scale.kernels.cpu.precision import multiplies_in_float32

TILE, POINTS = 4, 6
_FINITE_POINTS = (0.0, 1.0, -1.0, 2.0, -2.0)  # the sixth is infinity
# With fewer channels or larger maps, the transforms cost more than is saved.
FEWEST_CHANNELS, LARGEST_SIDE = 64, 16


def winograd_pays(maps: Tensor) -> bool:
    """Only in float32, since it loses about five bits."""
    return (
        multiplies_in_float32(maps)
        and maps.shape[1] >= FEWEST_CHANNELS
        and all(side % TILE == 0 and side <= LARGEST_SIDE for side in maps.shape[2:])
    )


def winograd_convolution(maps: Tensor, filters: Tensor) -> Tensor:
    """`conv2d(maps, filters, padding=1)` for sides that are multiples of 4. The result is channels last."""
    (count, inputs, height, width), outputs = maps.shape, len(filters)
    spread_rows, spread_filters, gather_rows = _transforms(height, maps.dtype)
    spread_columns, _, gather_columns = _transforms(width, maps.dtype)
    rows, columns = len(spread_rows), len(spread_columns)
    points = spread_rows @ maps.permute(2, 3, 0, 1).reshape(height, -1)
    points = torch.bmm(spread_columns.expand(rows, -1, -1), points.view(rows, width, -1))
    weights = spread_filters @ filters.permute(2, 3, 1, 0).reshape(9, -1)
    weights = weights.view(POINTS, 1, POINTS, inputs, outputs).expand(-1, height // TILE, -1, -1, -1)
    products = torch.bmm(points.view(rows * POINTS, -1, inputs), weights.reshape(-1, inputs, outputs))
    pixels = torch.bmm(gather_columns.expand(rows, -1, -1), products.view(rows, columns, -1))
    pixels = (gather_rows @ pixels.view(rows, -1)).view(height, width, count, outputs)
    return pixels.permute(2, 0, 1, 3).contiguous().permute(0, 3, 1, 2)


@cache
def _transforms(side: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """A line of pixels to each point of each tile, a filter to the points, and products back to a line."""

    def powers(count: int) -> Tensor:
        finite = torch.linalg.vander(torch.tensor(_FINITE_POINTS, dtype=torch.float64), N=count)
        return torch.cat([finite, torch.eye(count)[-1:]])

    tiles = side // TILE
    windows = torch.eye(side + 2, dtype=torch.float64)[1:-1].unfold(1, POINTS, TILE)  # the padding drops out
    spread = torch.einsum("stw,wp->pts", windows, powers(POINTS).inverse()).reshape(-1, side)
    gather = torch.einsum("tu,po->topu", torch.eye(tiles, dtype=torch.float64), powers(TILE)).reshape(
        side, -1
    )
    filters = torch.kron(powers(3), powers(3))
    return spread.to(dtype).contiguous(), filters.to(dtype), gather.to(dtype).contiguous()
