"""Text-driven augmentation as a module: the bank, the projection, and the loss on augmented features."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import embedding

from tdma_scale.errors import UserError
from tdma_scale.kernels import loss_op, op
from tdma_scale.kernels.cpu import loss as cpu_loss
from tdma_scale.kernels.cpu.linear import linear
from tdma_scale.kernels.draws import Sampling, check_bank, checked_sampling, describe
from tdma_scale.model.losses import Criterion, Target

# Outside the trainer, each rank draws from a stretch of the sample stream of its own.
_POSITIONS_PER_RANK = 2**44


class TextAugment(nn.Module):
    """Adds α · proj(Δ) to features, where Δ is what an attribute adds to the text of the feature's class.

    `bank` is [classes, variants, text_dim]. It follows the module to a device, keeps its dtype, and is
    neither saved in `state_dict` nor broadcast by DDP. Every call draws afresh: from PyTorch's generator,
    as dropout does, or, given a `seed`, from a stream of the module's own. In eval mode nothing is added.
    """

    projection: nn.Parameter | None

    def __init__(
        self,
        bank: Tensor,
        feature_dim: int,
        draws: int = 30,
        *,
        projection: Literal["learned", "identity"] = "learned",
        strength: float = 1.0,
        seed: int | None = None,
        backend: op.Backend = "auto",
    ) -> None:
        super().__init__()
        check_bank(bank)
        self.bank = bank.detach()
        self.feature_dim, self.draws, self.strength = feature_dim, draws, float(strength)
        self.seed, self.backend = seed, backend
        self.register_parameter("projection", _new_projection(projection, feature_dim, bank, seed))
        self._rows_seen = torch.zeros((), dtype=torch.int64, device=bank.device)

    @classmethod
    def from_class_names(
        cls,
        names: Sequence[str],
        feature_dim: int,
        encoder: str = "clip",
        draws: int = 30,
        *,
        templates: str | Sequence[str] = "default",
        attributes: str | Sequence[str] = "default",
        **options: Any,
    ) -> Self:
        """Build the bank for `names`, in label order, or find it cached. `options` go to the constructor."""
        from tdma_scale.text.bank import load_bank

        bank = load_bank(names, encoder=encoder, templates=templates, attributes=attributes)
        return cls(bank.deltas, feature_dim, draws, **options)

    def forward(self, features: Tensor, labels: Tensor) -> Tensor:
        """[batch, feature_dim] to [batch, draws, feature_dim]."""
        if not self.training:
            return features[:, None].repeat(1, self.draws, 1)
        sampling = self._sampling(features, labels, *self._next_draws(features.shape[0]))
        return op.augment(features, self.projection, sampling, self.backend)

    def loss(self, features: Tensor, labels: Tensor, classifier: nn.Module) -> Tensor:
        """The mean of the clean and the augmented cross-entropy; in eval mode, the clean one."""
        logits = classifier(features)
        criterion, target = Criterion(), Target(labels)
        if not self.training:
            return criterion(logits, target).mean()
        if isinstance(classifier, nn.Linear) and type(classifier).forward is nn.Linear.forward:
            sampling = self._sampling(logits, labels, *self._next_draws(features.shape[0]))
            augmented = self._losses(logits, classifier.weight, target, criterion, sampling, averaged=True)
        else:
            # Only a plain linear map can be folded. Any other head sees every augmented feature.
            more = classifier(self(features, labels).flatten(0, 1))
            augmented = criterion(more.unflatten(0, (-1, self.draws)), target)
        return (criterion(logits, target).mean() + augmented.mean()) / 2

    def augmented_losses(
        self,
        clean_logits: Tensor,
        weight: Tensor,
        target: Target,
        criterion: Criterion,
        *,
        seed: Tensor,
        positions: Tensor,
    ) -> Tensor:
        """Per row, the mean over draws of the loss on clean_logits + α · weight · proj(Δ)."""
        sampling = self._sampling(clean_logits, target.labels, seed, positions)
        return self._losses(clean_logits, weight, target, criterion, sampling, averaged=False)

    def extra_repr(self) -> str:
        return f"bank={list(self.bank.shape)}, feature_dim={self.feature_dim}, draws={self.draws}"

    def _losses(
        self,
        clean_logits: Tensor,
        weight: Tensor,
        target: Target,
        criterion: Criterion,
        sampling: Sampling,
        averaged: bool,
    ) -> Tensor:
        """Each row's loss by the fastest route. A caller that will average them may get their mean."""
        classes = self.bank.shape[0]
        if weight.shape != (classes, self.feature_dim) or clean_logits.shape[1] != classes:
            raise UserError(
                f"The classifier must map {self.feature_dim} features to the bank's {classes} classes, "
                f"but its weight is {describe(weight)} and it gave {clean_logits.shape[1]} logits."
            )
        triton = op.uses_triton(self.backend, clean_logits, self.bank)
        fused = criterion.kind == "cross_entropy"
        projection = None if self.projection is None else self.projection.to(weight.dtype)
        # Finding the distinct draws would stall a GPU, and break a compiled graph.
        if clean_logits.is_cpu and not triton and not torch.compiler.is_compiling():
            deltas, index, alpha = cpu_loss.distinct_deltas(sampling)
            shifts = _logit_shifts(deltas.to(weight.dtype), weight, projection)
            if fused:
                wanted = criterion.distribution(target, clean_logits)
                return cpu_loss.row_losses(clean_logits, shifts, index, alpha, wanted)
            logits = clean_logits[:, None].addcmul(alpha[..., None], embedding(index, shifts))
        elif projection is None or folding_is_cheaper(clean_logits.shape[0] * self.draws, weight, projection):
            folded = weight if projection is None else weight @ projection
            if fused and triton:
                kernel = loss_op.mean_loss if averaged else loss_op.row_losses
                return kernel(clean_logits, folded, criterion.distribution(target, clean_logits), sampling)
            logits = op.augment(clean_logits, folded, sampling, self.backend)
        else:
            origin = weight.new_zeros((), dtype=op.product_dtype(weight))
            origin = origin.expand(clean_logits.shape[0], self.feature_dim)
            logits = clean_logits[:, None] + linear(
                op.augment(origin, projection, sampling, self.backend), weight
            )
        return criterion(logits, target).mean(1)

    def _sampling(self, rows: Tensor, labels: Tensor, seed: Tensor, positions: Tensor) -> Sampling:
        return checked_sampling(rows, labels, self.bank, seed, positions, self.draws, self.strength)

    def _next_draws(self, batch: int) -> tuple[Tensor, Tensor]:
        """A seed and positions, made on the device so that a CUDA graph draws afresh on each replay."""
        device = self.bank.device
        rank = distributed.get_rank() if distributed.is_available() and distributed.is_initialized() else 0
        positions = torch.arange(batch, device=device) + rank * _POSITIONS_PER_RANK
        if self.seed is None:
            return torch.randint(2**62, (), device=device), positions
        positions += self._rows_seen
        self._rows_seen.add_(batch)
        return torch.full((), self.seed, device=device), positions

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Not buffers, because DDP would broadcast the gigabytes of a bank before every step.
        device = fn(torch.empty(0, device=self.bank.device)).device
        # A bank expanded over its classes would be written out in full by a plain move.
        stored = self.bank[:1] if self.bank.stride(0) == 0 else self.bank
        self.bank = stored.to(device).expand_as(self.bank)
        self._rows_seen = self._rows_seen.to(device)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self


def folding_is_cheaper(rows: int, weight: Tensor, projection: Tensor) -> bool:
    """Whether (W P) Δ takes fewer multiplications than W (P Δ) for `rows` of Δ, forward and backward."""
    classes, (width, text_dim) = weight.shape[0], projection.shape
    # Δ takes no gradient, so a product with it is made twice, and any other three times.
    folded = 3 * classes * width * text_dim + 2 * rows * text_dim * classes
    return folded < 2 * rows * text_dim * width + 3 * rows * width * classes


def _logit_shifts(deltas: Tensor, weight: Tensor, projection: Tensor | None) -> Tensor:
    if projection is None:
        return linear(deltas, weight)
    if folding_is_cheaper(len(deltas), weight, projection):
        return linear(deltas, linear(weight, projection.T))
    return linear(linear(deltas, projection), weight)


def require_equal_widths(feature_dim: int, text_dim: int) -> None:
    if feature_dim != text_dim:
        raise UserError(
            f"The identity projection needs equal widths, but the features have {feature_dim} "
            f"and the text embeddings {text_dim}. Use the learned projection."
        )


def _new_projection(kind: str, feature_dim: int, bank: Tensor, seed: int | None) -> nn.Parameter | None:
    text_dim = bank.shape[2]
    if kind == "identity":
        require_equal_widths(feature_dim, text_dim)
        return None
    if kind != "learned":
        raise UserError(f"There is no projection {kind!r}. Use learned or identity.")
    generator = None if seed is None else torch.Generator().manual_seed(seed)
    bound = text_dim**-0.5  # as nn.Linear starts
    start = torch.empty(feature_dim, text_dim, device="cpu").uniform_(-bound, bound, generator=generator)
    return nn.Parameter(start.to(bank.device))
