"""A stage's loss as one module, from images to a number, which is what DDP and DeepSpeed wrap."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from tdma_scale.methods.mixing import Mixer
from tdma_scale.model.augment import TextAugment
from tdma_scale.model.encoding import encode
from tdma_scale.model.heads import TrainedHead
from tdma_scale.model.losses import Criterion, Target

TOTALS = ("loss", "clean_loss", "augmented_loss", "train_accuracy", "images")


class HeadLoss(nn.Module):
    """Features to each row's loss, clean loss, augmented loss and hit, as [4, rows]."""

    logit_offset: Tensor

    def __init__(self, head: TrainedHead, criterion: Criterion, augment: TextAugment | None, scale: float):
        super().__init__()
        self.head, self.criterion, self.augment = head, criterion, augment
        self.scale = scale  # of the sum of the clean and augmented losses
        self.register_buffer("logit_offset", torch.zeros_like(head.bias), persistent=False)

    def forward(self, features: Tensor, target: Target, seed: Tensor, positions: Tensor) -> Tensor:
        weight, bias = self.head.linear()
        bias = bias + self.logit_offset
        logits = linear(features, weight, bias)
        clean = self.criterion(logits, target)
        # On a CPU, argmax takes ten times as long.
        top = logits.detach().gather(1, target.labels[:, None])[:, 0] == logits.detach().amax(1)
        hits = 100.0 * top
        if self.augment is None:
            return torch.stack([clean, clean, torch.zeros_like(clean), hits])
        fused = self.criterion.kind == "cross_entropy"
        augmented = self.augment.augmented_losses(
            logits,
            weight,
            target.labels,
            seed=seed,
            positions=positions,
            distribution=self.criterion.distribution(target, logits) if fused else None,
            loss=None if fused else lambda more: self.criterion(more, target),
        )
        return torch.stack([self.scale * (clean + augmented), clean, augmented, hits])


class Objective(nn.Module):
    seed: Tensor

    def __init__(
        self, backbone: nn.Module, loss: HeadLoss, mixer: Mixer | None, seed: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.backbone, self.loss, self.mixer, self.compute_dtype = backbone, loss, mixer, dtype
        self.register_buffer("seed", torch.tensor(seed), persistent=False)

    def forward(self, inputs: Tensor, labels: Tensor, positions: Tensor, weights: Tensor) -> Tensor:
        """The sums, over the rows whose weight is 1, of each of TOTALS."""
        target = Target(labels)
        if self.mixer is not None:
            inputs, target = self.mixer(inputs, labels, self.seed, positions)
        features = encode(self.backbone, inputs, self.compute_dtype)
        with torch.autocast(inputs.device.type, enabled=False):
            rows = self.loss(features, target, self.seed, positions)
            return torch.cat([(rows * weights).sum(1), weights.sum()[None]])
