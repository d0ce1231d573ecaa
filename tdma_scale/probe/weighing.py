"""The weights of a few terms, fitted to held-out images by Newton's method."""

from dataclasses import dataclass

import torch
from torch import Tensor

STEPS = 25
PULL = 1e-3  # towards the starting weights, on terms scaled to a spread of 1
PULL_IN_IMAGES = 0.5  # more of it, which fades as images are added


@dataclass(frozen=True)
class Questions:
    """Held-out images, each to be told among some of the classes."""

    labels: Tensor
    allowed: Tensor  # [rows, classes]
    shares: Tensor  # of the loss; they sum to 1
    images: int  # distinct ones among the rows


def weigh(terms: Tensor, questions: Questions, start: Tensor) -> tuple[Tensor, float]:
    """The weights of `terms`, [rows, classes, terms], and their cross-entropy."""
    labels, shares, allowed = questions.labels, questions.shares, questions.allowed
    rows, mask = torch.arange(len(labels)), allowed.float().log()
    terms = terms * allowed[..., None]
    terms -= terms.sum(1, keepdim=True) / allowed.sum(1)[:, None, None]
    terms *= allowed[..., None]
    spreads = (terms.square().sum((0, 1)) / allowed.sum()).sqrt()
    # A term that is alike for all classes holds only rounding errors.
    spreads = spreads.where(spreads > 1e-6 * spreads.max(), torch.inf)
    terms /= spreads
    origin = (start * spreads).nan_to_num(0, 0, 0)
    pull = PULL + PULL_IN_IMAGES / questions.images

    def losses(weights: Tensor) -> tuple[float, float]:
        fit = float(-(terms @ weights + mask).log_softmax(1)[rows, labels] @ shares)
        return fit + pull / 2 * float((weights - origin).square().sum()), fit

    weights = min((origin * share for share in (1, 0.3, 0.1)), key=losses)
    loss, fit = losses(weights)
    for _ in range(STEPS):
        chances = (terms @ weights + mask).softmax(1)
        expected = torch.einsum("rc,rck->rk", chances, terms)
        gradient = shares @ (expected - terms[rows, labels]) + pull * (weights - origin)
        weighted = (terms * (chances * shares[:, None]).sqrt()[..., None]).flatten(0, 1)
        hessian = weighted.T @ weighted - expected.T @ (expected * shares[:, None])
        step = torch.linalg.solve(hessian + pull * torch.eye(len(weights)), gradient)
        tries = ((moved := weights - step / 2**halvings, *losses(moved)) for halvings in range(12))
        weights, new, fit = next((one for one in tries if one[1] < loss), (weights, loss, fit))
        gain, loss = loss - new, new
        if gain < 1e-4:
            break
    return (weights / spreads).where(spreads.isfinite(), start), fit
