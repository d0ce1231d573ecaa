"""The kinds of evidence for a class. Each is linear in the features, so any weighted sum is a linear head.

Few terms, because a set of five classes cannot tell many apart. Those that are divided by 1 + the class's
images let a weight follow how much those images already tell.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tdma_scale.probe.gaussian import Spread

DISCRIMINANT = torch.tensor([1.0, 0, 0, 0, 0, 0])  # the weights of `from_images` that are plain LDA
ONE_RIDGE = 4  # its first terms, which use the shrinkage as it is given
RARITY, NO_IMAGE = 2, 3  # its constant terms: 1 / (1 + images), and 1 for a class with no image
ZERO_SHOT = [0, 2]  # the terms of `from_joint_text` whose sum is the zero-shot logit
FINER = 0.1  # of the shrinkage, for a second discriminant
PULL_SHRINKAGE = 0.003
MAP_RIDGE = 0.3
PAIRINGS, BY_CHANCE = 500, 0.01
FEWEST_TO_PAIR = 5  # classes; with fewer, the best of all pairings is no rare event
BEYOND_CHANCE = 4.0  # standard deviations of the cosine that random directions would give


@dataclass(frozen=True)
class Direction:
    """Term k of a class's logit is `scales[k] * (vector @ (features - centre)) + constants[k]`."""

    vectors: Tensor  # [classes, width]
    scales: Tensor  # [terms, classes]
    constants: Tensor


@dataclass(frozen=True)
class Evidence:
    centre: Tensor
    directions: list[Direction]

    def terms(self, features: Tensor) -> Tensor:
        """[rows, classes, terms]"""
        centred = features - self.centre
        return torch.cat(
            [
                (centred @ one.vectors.T)[..., None] * one.scales.T + one.constants.T
                for one in self.directions
            ],
            2,
        )

    def head(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The weight and bias that give `terms(features) @ weights`."""
        pairs = zip(self.directions, weights.split([len(one.scales) for one in self.directions]), strict=True)
        weight = torch.stack([(own @ one.scales)[:, None] * one.vectors for one, own in pairs]).sum(0)
        return weight, weights @ torch.cat([one.constants for one in self.directions]) - weight @ self.centre


def from_images(spread: Spread, shrinkage: float, means: Tensor, counts: Tensor) -> Evidence:
    """Linear discriminant analysis, with a correction for means that few images gave.

    It comes at two ridges, since the best one depends on how many images a class has.
    """
    seen, means = (counts > 0).float(), means - spread.centre
    rarity = seen / (1 + counts)

    def discriminant(ridge: float, *constants: Tensor) -> Direction:
        solved = spread.solve(means, ridge)
        own = -_dots(solved, means) / 2
        return _direction(solved, [seen, rarity], [seen * own, rarity * own, *constants])

    return Evidence(
        spread.centre, [discriminant(shrinkage, rarity, 1 - seen), discriminant(FINER * shrinkage)]
    )


def from_joint_text(spread: Spread, means: Tensor, counts: Tensor, text: Tensor) -> Evidence:
    """Where the text lies in the features' space: zero-shot logits, and each class's mean moved along it.

    The first's third term undoes the centring, and its last makes up for having no name. The second
    discounts the ways in which images vary anyhow.
    """
    ones, rarity, length = torch.ones_like(counts), 1 / (1 + counts), spread.total**0.5
    constants = [0 * ones, 0 * ones, text @ spread.centre / length, 1 - text.any(1).float()]
    zero_shot = _direction(text / length, [ones, rarity], constants)
    solved, means = (
        spread.solve(length * text, PULL_SHRINKAGE),
        (means - spread.centre) * (counts > 0)[:, None],
    )
    constants = [0 * ones, 0 * ones, rarity * _dots(solved, length * text), rarity * _dots(solved, means)]
    return Evidence(spread.centre, [zero_shot, _direction(solved, [ones, rarity], constants)])


def from_mapped_text(
    spread: Spread, shrinkage: float, means: Tensor, counts: Tensor, text: Tensor
) -> Evidence:
    """A pull towards the mean that a linear map, fitted to the other classes, makes of a class's text."""
    means = (means - spread.centre) * (counts > 0)[:, None]
    guesses, rarity = _mapped(text, means, counts > 0), 1 / (1 + counts)
    solved = spread.solve(guesses, shrinkage)
    constants = [-rarity * _dots(solved, guesses) / 2, rarity * _dots(solved, means)]
    return Evidence(spread.centre, [_direction(solved, [rarity], constants)])


def names_fit(means: Tensor, text: Tensor) -> bool:
    """Whether the classes suit their own texts better than they suit nearly any other pairing.

    The loss cannot tell: with few classes, some weighting of any directions at all will lower it.
    """
    if len(means) < 2:
        return False
    means, text = means - means.mean(0), text - text.mean(0)
    products, rows, random = (means @ text.T).numpy(), np.arange(len(means)), np.random.default_rng(0)
    by_chance = float(means.norm() * text.norm()) / ((len(rows) - 1) * means.shape[1]) ** 0.5
    if len(rows) < FEWEST_TO_PAIR and products.trace() <= BEYOND_CHANCE * by_chance:
        return False
    others = [products[rows, random.permutation(rows)].sum() for _ in range(PAIRINGS)]
    return bool(np.mean(np.greater(others, products[rows, rows].sum())) <= BY_CHANCE)


def centred_text(embeddings: Tensor) -> Tensor:
    """What sets each class's text apart from the others', at a mean length of 1. Zeros stand for no name."""
    unit, named = torch.nn.functional.normalize(embeddings), embeddings.any(1)
    centred = (unit - unit[named].mean(0)) * named[:, None]
    return centred.div(centred[named].norm(dim=1).mean().clamp_min(1e-6))


def _direction(vectors: Tensor, scales: list[Tensor], constants: list[Tensor]) -> Direction:
    """Terms beyond `scales` are constants alone."""
    zeros = [0 * scales[0]] * (len(constants) - len(scales))
    return Direction(vectors, torch.stack(scales + zeros), torch.stack(constants))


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
