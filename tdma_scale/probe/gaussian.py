"""Classes as Gaussians that share one covariance, so a rare class borrows the variation of the others."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from tdma_scale.probe.folds import Numbers, even_sample

MOST_ROWS = 32_768  # more make a covariance no better


def class_means(features: Tensor, labels: Numbers, rows: Numbers, classes: int) -> tuple[Tensor, Tensor]:
    """Means and counts over `rows`. The mean of no images is 0."""
    ordered = torch.from_numpy(rows[labels[rows].argsort(kind="stable")])
    counts = torch.from_numpy(np.bincount(labels[rows], minlength=classes))
    return embedding_bag(ordered, features, counts.cumsum(0) - counts), counts.float()


@dataclass(frozen=True)
class Spread:
    """How images vary within their classes."""

    centre: Tensor  # of the classes' means
    axes: Tensor  # [width, rank], orthonormal
    variances: Tensor  # along them
    total: float

    @classmethod
    def of(cls, features: Tensor, labels: Numbers, rows: Numbers, rank: int | None = None) -> "Spread":
        rows = even_sample(rows, labels, max(MOST_ROWS, 2 * int(labels.max() + 1)), np.random.default_rng(0))
        means, counts = class_means(features, labels, rows, int(labels.max()) + 1)
        own, present = labels[rows], means[counts > 0]
        weights = counts[own].rsqrt()  # between counting images alike and counting classes alike
        residuals = (features[rows] - means[own]) * (weights / weights.sum()).sqrt()[:, None]
        # Classes of one image show no variation, so the distance between them has to stand in.
        total = max(float(residuals.square().sum()), 0.1 * float(present.var(0, correction=0).sum())) or 1.0
        return cls(present.mean(0), *_principal_axes(residuals, rank), total)

    def solve(self, vectors: Tensor, shrinkage: float) -> Tensor:
        """(Σ + ridge)⁻¹ of each row. The ridge is `shrinkage` times the total variance."""
        ridge = shrinkage * self.total
        along = vectors @ self.axes * (self.variances / (self.variances + ridge))
        return (vectors - along @ self.axes.T) / ridge


def _principal_axes(residuals: Tensor, rank: int | None) -> tuple[Tensor, Tensor]:
    if rank is not None and rank < min(residuals.shape):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            _, deviations, axes = torch.svd_lowrank(residuals, rank)
        return axes, deviations.square()
    wide = len(residuals) < residuals.shape[1]
    variances, axes = torch.linalg.eigh(
        (residuals @ residuals.T if wide else residuals.T @ residuals).double()
    )
    real = variances > 1e-6 * variances[-1]
    variances, axes = variances[real].float(), axes[:, real].float()
    return residuals.T @ axes / variances.sqrt() if wide else axes, variances
