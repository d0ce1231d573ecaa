"""A stage's loss as one module, from images to named sums, which is what DDP and DeepSpeed wrap."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, normalize

from tdma_scale.errors import UserError
from tdma_scale.methods.mixing import Mixer, Target
from tdma_scale.model.augment import TextAugment
from tdma_scale.model.encoding import encode
from tdma_scale.model.heads import TrainedHead

Terms = dict[str, Tensor]
_TAKEN = ("loss", "clean_loss", "augmented_loss", "train_accuracy", "images", "seconds", "waiting")
_OFFERED = ("features", "weight", "progress", "logit_offset")  # to a loss that names them


class HeadLoss(nn.Module):
    """Features to each row's `loss`, and the other terms that are logged beside it."""

    logit_offset: Tensor
    progress: Tensor  # epoch / epochs

    def __init__(self, head: TrainedHead, criterion: nn.Module, augment: nn.Module | None, scale: float):
        super().__init__()
        self.head, self.criterion, self.augment = head, criterion, augment
        self.scale = scale  # of the sum of the clean and augmented losses
        self.register_buffer("logit_offset", torch.zeros_like(head.bias), persistent=False)
        self.register_buffer("progress", torch.zeros(()), persistent=False)
        self._asked = set(inspect.signature(criterion.forward).parameters) & set(_OFFERED)

    def forward(self, features: Tensor, target: Target, seed: Tensor, positions: Tensor) -> Terms:
        weight, bias = self.head.linear()
        bias = bias + self.logit_offset
        logits = linear(features, weight, bias)
        parts = self._parts(logits, target, features, weight)
        clean = _total(parts)
        # On a CPU, argmax takes ten times as long.
        top = logits.detach().gather(1, target.labels[:, None])[:, 0] == logits.detach().amax(1)
        terms = {"loss": clean, **parts}
        if self.augment is not None:
            augmented = self._augmented(
                features, logits, weight, bias, target, {"seed": seed, "positions": positions}
            )
            terms |= {
                "loss": self.scale * (clean + augmented),
                "clean_loss": clean,
                "augmented_loss": augmented,
            }
        for module in (self.criterion, self.augment):
            # DDP and ZeRO wait for the gradient of every parameter, even one that is used only later.
            if module is not None and not isinstance(module, TextAugment):
                for parameter in module.parameters():
                    terms["loss"] = terms["loss"] + 0 * parameter.sum()
        if "weight" in self._asked:  # such a loss may have no use for the bias
            terms["loss"] = terms["loss"] + 0 * bias.sum()
        return terms | {"train_accuracy": 100.0 * top}

    def _parts(self, logits: Tensor, target: Target, features: Tensor | None, weight: Tensor) -> Terms:
        """The criterion's terms for each row. Under mixing, each is blended over the row's two labels."""
        offered = zip(_OFFERED, (features, weight, self.progress, self.logit_offset), strict=True)
        asked = {name: value for name, value in offered if name in self._asked}
        parts = _named(self.criterion(logits, target.labels, **asked), len(logits))
        if target.partners is None or target.share is None:
            return parts
        others = _named(self.criterion(logits, target.partners, **asked), len(logits))
        return {name: others[name].lerp(part, target.share.to(part.dtype)) for name, part in parts.items()}

    def _augmented(
        self, features: Tensor, logits: Tensor, weight: Tensor, bias: Tensor, target: Target, keys: Any
    ) -> Tensor:
        """Each row's mean loss over its draws."""

        def losses(drawn: Tensor, more: Tensor | None = None) -> Tensor:
            draws = drawn.shape[1]
            repeated = Target(*(None if part is None else part.repeat_interleave(draws) for part in target))  # type: ignore[arg-type]
            flat = None if more is None else more.flatten(0, 1)
            return _total(self._parts(drawn.flatten(0, 1), repeated, flat, weight)).view(-1, draws)

        augment: Any = self.augment
        if getattr(self.criterion, "ignores_feature_length", False):
            # Or the backbone would shrink its features, at no cost, until Δ alone gave the label away.
            features = normalize(features) * features.detach().norm(dim=1, keepdim=True)
        if not isinstance(augment, TextAugment):
            more = augment(features, target.labels).reshape(len(features), -1, features.shape[1])
        elif "features" in self._asked:
            more = augment.augmented_features(features, target.labels, **keys)
        elif callable(wanted := getattr(self.criterion, "distribution", None)):
            distribution = wanted(logits, target.labels)
            if target.partners is not None and target.share is not None:
                distribution = wanted(logits, target.partners).lerp(distribution, target.share[:, None])
            return augment.augmented_losses(logits, weight, target.labels, distribution=distribution, **keys)
        else:
            return augment.augmented_losses(logits, weight, target.labels, loss=losses, **keys)
        return losses(linear(more, weight, bias), more).mean(1)


class Objective(nn.Module):
    """Owns a stage's weights, from its first step to its last."""

    seed: Tensor

    def __init__(
        self, backbone: nn.Module, loss: HeadLoss, mixer: Mixer | None, seed: int, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.backbone, self.loss, self.mixer, self.compute_dtype = backbone, loss, mixer, dtype
        self.hooks = nn.ModuleList()  # those that keep tensors, so that these move and are saved
        self.register_buffer("seed", torch.tensor(seed), persistent=False)
        if mixer:
            mixer.attach(backbone)

    def forward(self, inputs: Tensor, labels: Tensor, positions: Tensor, weights: Tensor) -> Terms:
        """Each term's sum over the rows whose weight is 1, and their number as `images`."""
        target = Target(labels)
        if self.mixer is not None:
            inputs, target = self.mixer(inputs, labels, self.seed, positions)
        features = encode(self.backbone, inputs, self.compute_dtype)
        with torch.autocast(inputs.device.type, enabled=False):
            terms = self.loss(features, target, self.seed, positions)
            sums = {name: (rows * weights).sum() for name, rows in terms.items()}
        return {name: one if name == "loss" else one.detach() for name, one in sums.items()} | {
            "images": weights.sum()
        }


def _named(result: Any, rows: int) -> Terms:
    parts = dict(result) if isinstance(result, Mapping) else {"loss": result}
    for name, part in parts.items():
        if not isinstance(part, Tensor) or part.shape != (rows,):
            given = list(part.shape) if isinstance(part, Tensor) else type(part).__name__
            raise UserError(
                f'A loss gives one value for each of {rows} rows, not {given}. Use reduction="none".'
            )
        if isinstance(result, Mapping) and name in (*_TAKEN, "stage", "step", "epoch", "lr"):
            raise UserError(f"A loss's term cannot be named {name!r}, which the log uses already.")
    return parts


def _total(parts: Terms) -> Tensor:
    first, *rest = parts.values()
    return sum(rest, first)
