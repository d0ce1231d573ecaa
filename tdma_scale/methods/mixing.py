"""Mixup, CutMix and Manifold Mixup.

Rows 2i and 2i + 1 are mixed with each other. The sample plan is already a shuffle, so neighbours are random
pairs, and a pair's λ, box and layer follow from its position, whichever process holds it.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tdma_scale.kernels.draws import philox
from tdma_scale.model.backbones.building import hidden_layers

QUANTILE_BITS = 14
HIDDEN_MIX_POINTS = 3


class Target(NamedTuple):
    """share · onehot(labels) + (1 − share) · onehot(partners). `labels` is the heavier of the two."""

    labels: Tensor
    partners: Tensor | None = None
    share: Tensor | None = None


def partners(rows: Tensor) -> Tensor:
    return torch.unflatten(rows, 0, (-1, 2)).flip(1).flatten(0, 1)


def blend(rows: Tensor, share: Tensor) -> Tensor:
    """share · row + (1 − share) · its partner."""
    return partners(rows).lerp(rows, share.to(rows.dtype).view(-1, *[1] * (rows.ndim - 1)))


def paste_boxes(images: Tensor, share: Tensor, row: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
    """Paste in a box of the partner of area 1 − share, centred at fractions `row` and `column`.

    The box is clipped at the border, so the share that each image really keeps is returned too.
    """

    def covered(centre: Tensor, pixels: int) -> Tensor:
        middles = (torch.arange(pixels, device=images.device) + 0.5) / pixels
        return (middles - centre[:, None]).abs() < (1 - share[:, None]).sqrt() / 2

    box = covered(row, images.shape[2])[:, :, None] & covered(column, images.shape[3])[:, None, :]
    return torch.where(box[:, None], partners(images), images), 1 - box.float().mean((1, 2))


def mixed_target(labels: Tensor, share: Tensor) -> Target:
    others, heavier = partners(labels), share >= 0.5
    return Target(labels.where(heavier, others), others.where(heavier, labels), share.maximum(1 - share))


class Mixer(nn.Module):
    quantiles: Tensor

    def __init__(self, kind: str, alpha: float) -> None:
        from scipy.special import betaincinv

        super().__init__()
        self.kind = kind
        levels = (torch.arange(2**QUANTILE_BITS, dtype=torch.float64) + 0.5) / 2**QUANTILE_BITS
        quantiles = torch.from_numpy(betaincinv(alpha, alpha, levels.numpy())).float()
        self.register_buffer("quantiles", quantiles, persistent=False)
        self._hidden_points = 0
        self._shares = torch.empty(0)  # [mix point, row] for the batch in flight

    def attach(self, backbone: nn.Module) -> None:
        """For Manifold Mixup, hook evenly spaced hidden layers, short of the last."""
        if self.kind != "manifold_mixup":
            return
        layers = hidden_layers(backbone)
        parts = HIDDEN_MIX_POINTS + 1
        depths = sorted({max(0, len(layers) * part // parts - 1) for part in range(1, parts)})
        self._hidden_points = len(depths)
        for point, depth in enumerate(depths, start=1):
            layers[depth].register_forward_hook(partial(self._mix_hidden, point))

    def forward(
        self, images: Tensor, labels: Tensor, seed: Tensor, positions: Tensor
    ) -> tuple[Tensor, Target]:
        pair = positions[::2].repeat_interleave(2)
        # The last counter word keeps these numbers apart from Δ's and α's.
        words = philox(seed, pair & 0xFFFFFFFF, pair >> 32, torch.zeros_like(pair), torch.ones_like(pair))
        share = self.quantiles[words[0] >> (32 - QUANTILE_BITS)]
        if self.kind == "cutmix":
            mixed, share = paste_boxes(images, share, words[1] / 2**32, words[2] / 2**32)
        else:
            # Point 0 is the input. A pair passes every point but its own with a share of 1.
            points = torch.arange(self._hidden_points + 1, device=images.device)
            self._shares = share.where(points[:, None] == words[3] % len(points), 1)
            mixed = blend(images, self._shares[0])
        layout = torch.channels_last
        return mixed.contiguous(memory_format=layout), mixed_target(labels, share)

    def _mix_hidden(self, point: int, _layer: nn.Module, _inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return blend(output[0], self._shares[point]), *output[1:]
        return blend(output, self._shares[point])
