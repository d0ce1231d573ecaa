"""Tunes the last layers of a vision transformer, on the tokens that its frozen layers gave once."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from tdma_scale.model.encoding import encode

EPOCHS, BATCH, FEWEST_STEPS = 4, 16, 20
RATE, HEAD_RATE, WARMUP = 1e-4, 1e-3, 0.15


class Tail(nn.Module):
    """A copy of a timm ViT from its last `layers` blocks on: tokens to features."""

    def __init__(self, vit: Any, layers: int) -> None:
        super().__init__()
        self.vit, self.first = copy.deepcopy(vit).requires_grad_(False), len(vit.blocks) - layers
        self.vit.blocks[self.first :].requires_grad_(True)

    def tokens(self, images: Tensor) -> Tensor:
        """What the frozen blocks give."""
        (found,) = self.vit.forward_intermediates(
            images,
            [self.first - 1],
            return_prefix_tokens=True,
            stop_early=True,
            output_fmt="NLC",
            intermediates_only=True,
        )
        return torch.cat(found[::-1], 1) if isinstance(found, tuple) else torch.as_tensor(found)

    def forward(self, tokens: Tensor) -> Tensor:
        features: Tensor = self.vit.forward_head(self.vit.norm(self.vit.blocks[self.first :](tokens)))
        return features

    def tuned_weights(self) -> dict[str, Tensor]:
        """By their names in the ViT."""
        return {name: one.detach().cpu() for name, one in self.vit.named_parameters() if one.requires_grad}


def step_count(images: int) -> int:
    return max(FEWEST_STEPS, EPOCHS * images // BATCH)


@torch.enable_grad()
def tune(
    tail: Tail,
    head: nn.Linear,
    tokens: Tensor,
    labels: Tensor,
    *,
    dtype: torch.dtype,
    seed: int,
    advance: Callable[[int], object],
) -> None:
    """`head` is fitted to the frozen features already, so that its first errors do not undo them."""
    counts, device = labels.bincount(minlength=head.out_features).clamp_min(1), head.weight.device
    # Half of the imbalance is met by drawing, and the rest in the loss.
    chances, offsets = counts[labels] ** -0.5, (counts.log() / 2).to(device)
    steps, random = step_count(len(labels)), torch.Generator().manual_seed(seed)
    trained = [one for one in tail.parameters() if one.requires_grad]
    optimizer = torch.optim.AdamW([{"params": trained}, {"params": list(head.parameters())}], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [RATE, HEAD_RATE], steps, pct_start=WARMUP)
    for _ in range(steps):
        rows = torch.multinomial(chances, min(BATCH, len(labels)), generator=random)
        logits = head(encode(tail, tokens[rows].to(device), dtype)) + offsets
        cross_entropy(logits, labels[rows].to(device)).backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        advance(1)
