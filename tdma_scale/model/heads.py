"""What a stage does to the linear head. Whatever that is, a plain `nn.Linear` comes out."""

import torch
from torch import Tensor, nn


class TrainedHead(nn.Module):
    """The head while it trains: a weight, a bias and, if the stage adds them, a scale for each class.

    With an `anchor`, what trains is the difference from it, so weight decay pulls towards the anchor. With a
    `centre` and `spread`, it trains as if on (features − centre) / spread, so one rate suits any backbone.
    """

    anchor: Tensor | None
    centre: Tensor | None

    def __init__(
        self,
        head: nn.Linear,
        *,
        anchor: Tensor | None = None,
        centre: Tensor | None = None,
        spread: float = 1.0,
        new: bool = False,
    ) -> None:
        """A `new` head is the start of what is learned. Any other is the whole function to start from."""
        super().__init__()
        self.register_buffer("anchor", anchor, persistent=False)
        self.register_buffer("centre", centre, persistent=False)
        self.spread = spread
        weight, bias = (part.detach().to("cpu", copy=True) for part in (head.weight, head.bias))
        if not new:
            bias = bias if centre is None else bias + weight @ centre
            weight = spread * weight - (0 if anchor is None else anchor)
        self.weight = nn.Parameter(weight)
        self.bias = nn.Parameter(bias)
        self.scales: nn.Parameter | None = None

    def linear(self) -> tuple[Tensor, Tensor]:
        weight: Tensor = self.weight if self.anchor is None else self.weight + self.anchor
        bias: Tensor = self.bias
        if self.centre is not None:
            weight = weight / self.spread
            bias = bias - weight @ self.centre
        if self.scales is None:
            return weight, bias
        return self.scales[:, None] * weight, self.scales * bias


def text_directions(class_embeddings: Tensor, width: int, seed: int | None) -> Tensor:
    """A unit vector for each class: its text's embedding, less what all classes share.

    With a `seed`, they are turned into a space of `width` by a random map that keeps their angles, as far
    as that width can.
    """
    unit = nn.functional.normalize(class_embeddings, dim=1)
    centred = unit - unit.mean(0)
    if seed is not None:
        axes = torch.linalg.svd(centred, full_matrices=False).Vh[:width]
        random = torch.randn(width, len(axes), generator=torch.Generator().manual_seed(seed))
        centred = centred @ axes.T @ torch.linalg.qr(random).Q.T
    return nn.functional.normalize(centred, dim=1)


@torch.no_grad()
def set_head(head: nn.Linear, weight: Tensor, bias: Tensor) -> None:
    head.weight.copy_(weight)
    head.bias.copy_(bias)
