"""A training pass of `convnet` on a CPU in float32, with Winograd's convolution and with PyTorch's own."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from benchmarks.harness import OURS, Row, arguments, report, side_by_side
from tdma_scale.model.backbones.small_nets import ConvNet, WinogradConv2d
from tdma_scale.recipe.loading import load_recipe

RECIPES = ("cifar100_lt_cpu", "cifar100_lt_best_cpu", "cifar100_lt_best")


def measure(recipe: str, batch: int, repeats: int) -> Row:
    layout: dict[str, Any] = {"memory_format": torch.channels_last}
    ours = ConvNet(**load_recipe(recipe).model.options).to(**layout)
    plain, images = copy.deepcopy(ours), torch.randn(batch, 3, 32, 32).to(**layout)
    for layer in plain.modules():
        if isinstance(layer, WinogradConv2d):
            layer.__class__ = nn.Conv2d  # type: ignore[assignment]
    contenders = {
        OURS: lambda: ours(images).square().sum().backward(),
        "PyTorch, channels last": lambda: plain(images).square().sum().backward(),
    }
    return Row(f"the net of {recipe}, batch {batch}", side_by_side(contenders, repeats=repeats))


def rows(quick: bool) -> Iterator[Row]:
    for recipe in RECIPES:
        yield measure(recipe, *((2, 1) if quick else (256, 5)))


if __name__ == "__main__":
    chosen = arguments(__doc__).parse_args()
    report(rows(chosen.quick), chosen)
