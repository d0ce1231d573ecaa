"""The kinds of evidence for a class. Each is linear in the features, so any weighted sum is a linear head.

Few terms, because a set of five classes cannot tell many apart. Those that are divided by 1 + the class's
images let a weight follow how much those images already tell.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdma_scale.probe.gaussian import Spread

DISCRIMINANT = torch.tensor([1.0, 0, 0, 0])  # the weights of `from_images` that are plain LDA
MAP_RIDGE = 0.3
PAIRINGS, BY_CHANCE = 500, 0.01


@dataclass(frozen=True)
class Evidence:
    """Term k of a class's logit is `scales[k] * (direction @ (features - centre)) + constants[k]`."""

    centre: Tensor
    directions: Tensor  # [classes, width]
    scales: Tensor  # [terms, classes]
    constants: Tensor

    def terms(self, features: Tensor) -> Tensor:
        """[rows, classes, terms]"""
        return ((features - self.centre) @ self.directions.T)[..., None] * self.scales.T + self.constants.T

    def head(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias that give `terms(features) @ weights`."""
        weight = (weights @ self.scales)[:, None] * self.directions
        return weight, weights @ self.constants - weight @ self.centre


def from_images(spread: Spread, shrinkage: float, means: Tensor, counts: Tensor) -> Evidence:
    """Linear discriminant analysis, with a correction for means that few images gave."""
    seen, means = (counts > 0).float(), means - spread.centre
    solved, rarity = spread.solve(means, shrinkage), seen / (1 + counts)
    own = -_dots(solved, means) / 2
    scales, constants = [seen, rarity, 0 * seen, 0 * seen], [seen * own, rarity * own, rarity, 1 - seen]
    return Evidence(spread.centre, solved, torch.stack(scales), torch.stack(constants))


def from_joint_text(spread: Spread, counts: Tensor, text: Tensor) -> Evidence:
    """Zero-shot logits, where the text lies in the features' space. The last term undoes their centring."""
    directions, ones = text / spread.total**0.5, torch.ones_like(counts)
    scales, constants = [ones, 1 / (1 + counts), 0 * ones], [0 * ones, 0 * ones, directions @ spread.centre]
    return Evidence(spread.centre, directions, torch.stack(scales), torch.stack(constants))


def from_mapped_text(
    spread: Spread, shrinkage: float, means: Tensor, counts: Tensor, text: Tensor
) -> Evidence:
    """A pull towards the mean that a linear map, fitted to the other classes, makes of a class's text."""
    means = (means - spread.centre) * (counts > 0)[:, None]
    guesses, rarity = _mapped(text, means, counts > 0), 1 / (1 + counts)
    solved = spread.solve(guesses, shrinkage)
    constants = [-rarity * _dots(solved, guesses) / 2, rarity * _dots(solved, means)]
    return Evidence(spread.centre, solved, torch.stack([rarity, 0 * rarity]), torch.stack(constants))


def names_fit(means: Tensor, text: Tensor) -> bool:
    """Whether the classes suit their own texts better than they suit nearly any other pairing.

    The loss cannot tell: with few classes, some weighting of any directions at all will lower it.
    """
    products, random = ((means - means.mean(0)) @ text.T).numpy(), np.random.default_rng(0)
    rows = np.arange(len(means))
    others = [products[rows, random.permutation(rows)].sum() for _ in range(PAIRINGS)]
    return bool(np.mean(np.greater(others, products[rows, rows].sum())) <= BY_CHANCE)


def centred_text(embeddings: Tensor) -> Tensor:
    """What sets each class's text apart from the others', at a mean length of 1."""
    unit = torch.nn.functional.normalize(embeddings)
    centred = unit - unit.mean(0)
    return centred.div(centred.norm(dim=1).mean().clamp_min(1e-6))


def _mapped(text: Tensor, means: Tensor, seen: Tensor) -> Tensor:
    """Ridge regression from texts to means, in which no class sees its own."""
    if len(text) < text.shape[1]:
        text = torch.linalg.qr(text.T, mode="r").R.T  # the same products, in fewer columns
    known = text * seen[:, None]
    solved = torch.linalg.solve(known.T @ known + MAP_RIDGE * torch.eye(text.shape[1]), text.T).T
    leverage = _dots(solved, known)[:, None]
    return torch.div(solved @ (known.T @ means) - leverage * means, 1 - leverage)


def _dots(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(1)
