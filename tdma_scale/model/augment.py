"""Text-driven augmentation as a module: the bank, the projection, and the loss on augmented features."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, distributed, nn
from torch.nn.functional import cross_entropy

from tdma_scale.errors import UserError
from tdma_scale.kernels import op, routes
from tdma_scale.kernels.draws import Sampling, check_bank, checked_sampling, describe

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
        seed, positions = self._next_draws(features.shape[0])
        return self.augmented_features(features, labels, seed=seed, positions=positions)

    def loss(self, features: Tensor, labels: Tensor, classifier: nn.Module) -> Tensor:
        """The mean of the clean and the augmented cross-entropy; in eval mode, the clean one."""
        logits = classifier(features)
        if not self.training:
            return _cross_entropy(logits, labels)
        if isinstance(classifier, nn.Linear) and type(classifier).forward is nn.Linear.forward:
            sampling = self._sampling(logits, labels, *self._next_draws(features.shape[0]))
            one_hot = sampling.labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
            augmented = self._losses(logits, classifier.weight, sampling, one_hot, averaged=True).mean()
        else:
            # Only a plain linear map can be folded. Any other head sees every augmented feature.
            more = classifier(self(features, labels).flatten(0, 1))
            augmented = _cross_entropy(more, labels.repeat_interleave(self.draws))
        return (_cross_entropy(logits, labels) + augmented) / 2

    def augmented_features(
        self, features: Tensor, labels: Tensor, *, seed: Tensor, positions: Tensor
    ) -> Tensor:
        """[rows, draws, feature_dim]. A row's draws depend only on `seed` and on its entry in `positions`."""
        sampling = self._sampling(features, labels, seed, positions)
        return op.augment(features, self.projection, sampling, self.backend)

    def augmented_losses(
        self,
        clean_logits: Tensor,
        weight: Tensor,
        labels: Tensor,
        *,
        seed: Tensor,
        positions: Tensor,
        distribution: Tensor | None = None,
        loss: routes.Loss | None = None,
    ) -> Tensor:
        """Per row, the mean over draws of a loss on clean_logits + α · weight · proj(Δ).

        Give a `distribution`, [rows, classes] with rows that sum to 1, for the fused cross-entropy against
        it. Or give a `loss`, from logits [rows, draws, classes] to [rows, draws].
        """
        given = [one for one in (distribution, loss) if one is not None]
        if len(given) != 1:
            raise ValueError("Give either a distribution or a loss.")
        return self._losses(
            clean_logits, weight, self._sampling(clean_logits, labels, seed, positions), given[0]
        )

    def extra_repr(self) -> str:
        return f"bank={list(self.bank.shape)}, feature_dim={self.feature_dim}, draws={self.draws}"

    def _losses(
        self,
        logits: Tensor,
        weight: Tensor,
        sampling: Sampling,
        loss: Tensor | routes.Loss,
        averaged: bool = False,
    ) -> Tensor:
        classes = self.bank.shape[0]
        if weight.shape != (classes, self.feature_dim) or logits.shape[1] != classes:
            raise UserError(
                f"The classifier must map {self.feature_dim} features to the bank's {classes} classes, "
                f"but its weight is {describe(weight)} and it gave {logits.shape[1]} logits."
            )
        if isinstance(loss, Tensor):
            if loss.shape != logits.shape:
                raise ValueError(f"The distribution must be {list(logits.shape)}, not {describe(loss)}.")
            loss = loss.detach().to(torch.promote_types(logits.dtype, torch.float32))
        return routes.augmented_losses(
            logits, weight, self.projection, sampling, self.backend, loss, averaged
        )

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


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return cross_entropy(wide, labels.long(), ignore_index=-(2**62))  # PyTorch would quietly pass over -100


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
