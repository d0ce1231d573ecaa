"""From a model's probabilities to an answer: the class prior, the operating point and the unknown."""

import difflib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tdma_scale.errors import UserError
from tdma_scale.model.stored import CROSS_VALIDATION, NOVELTY, PREDICTIONS, held_log_prior, read_config
from tdma_scale.results.operating import image_weights, threshold_to_be_right, threshold_to_find
from tdma_scale.results.predictions import Predictions

Prior = str | Mapping[str, float] | None  # "balanced", "training", or percentages by class id
Values = NDArray[np.float64]


@dataclass(frozen=True)
class Wishes:
    """What the user asks of the answers."""

    prior: Prior = None
    find: Mapping[str, float] | None = None  # one class, and the percentage of it
    right: float | None = None  # the percentage of answers; the other images are "unsure"
    unknown_above: float | None = None  # a novelty


@dataclass(frozen=True)
class Rules:
    """Wishes as thresholds for one model. An export stores them."""

    offsets: list[float]  # added to the logits
    sought: int | None = None  # the class that wins from a score of `threshold`
    threshold: float = 0.0  # with no class sought, the top score under which the answer is `unsure`
    most_novelty: float = 1.0
    unknown: str = "unknown"
    unsure: str = "unsure"
    decides: bool = False  # whether the answer may be other than the likeliest class

    def answer(self, chances: Values, novelty: float | None, ids: Sequence[str]) -> str:
        if novelty is not None and novelty > self.most_novelty:
            return self.unknown
        scores, best = chances.astype(np.float32), int(chances.argmax())  # as they were when they set it
        if self.sought is not None:
            return ids[self.sought if scores[self.sought] >= self.threshold else best]
        return ids[best] if scores[best] >= self.threshold else self.unsure


def rules_for(wishes: Wishes, folder: Path) -> Rules | None:
    """None if nothing is asked."""
    decides = bool(wishes.find) or wishes.right is not None or wishes.unknown_above is not None
    if wishes.prior is None and not decides:
        return None
    folder, config = folder.expanduser(), read_config(folder)
    ids, train_counts = [name.id for name in config.classes], config.train_counts
    level = 1.0 if wishes.unknown_above is None else wishes.unknown_above
    if not 0 < level <= 1:
        raise UserError(f"A novelty lies between 0 and 1, so {level:g} is no level. Try 0.95.")
    if level < 1 and not (folder / NOVELTY).is_file():
        raise UserError(f"{folder} has no {NOVELTY}, so it cannot tell what is unknown. Train it again.")
    if len(wishes.find or {}) + (wishes.right is not None) > 1:
        raise UserError("Choose one operating point: one class to find, or a share of right answers.")
    offsets, sought, least = np.zeros(len(ids)), None, 0.0
    if wishes.prior is not None or wishes.find or wishes.right is not None:
        held = held_log_prior(folder, len(ids))
        shares = np.exp(held) if wishes.prior is None else class_shares(wishes.prior, ids, train_counts)
        offsets = offsets if wishes.prior is None else prior_offsets(shares, held)
        if wishes.find or wishes.right is not None:
            answers = held_out_answers(folder).shifted(offsets)
            if wishes.right is None:
                sought, least = _finding(answers, ids, *next(iter((wishes.find or {}).items())))
            else:
                least = _being_right(answers, shares, wishes.right)
    return Rules(
        offsets.tolist(), sought, least, level, _unused("unknown", ids), _unused("unsure", ids), decides
    )


def class_shares(prior: str | Mapping[str, float], ids: list[str], train_counts: Sequence[int]) -> Values:
    """Classes that a mapping leaves out share the rest of 100%, as they do in training."""
    counts = np.maximum(train_counts, 1.0)
    if isinstance(prior, str):
        if prior not in ("balanced", "training"):
            raise UserError(
                f"The prior is balanced, training, or percentages as CLASS=5. It is not {prior!r}."
            )
        shares = counts if prior == "training" else np.ones(len(ids))
    else:
        shares = np.zeros(len(ids))
        for name, percent in prior.items():
            if not 0 < percent < math.inf:
                raise UserError(f"The prior of {name!r} must be above 0, not {percent:g}.")
            shares[_number(name, ids)] = percent
        if (rest := shares == 0).any():
            if shares.sum() >= 100:
                raise UserError(f"The prior's percentages leave nothing for the other {rest.sum()} classes.")
            shares[rest] = (100 - shares.sum()) * counts[rest] / counts[rest].sum()
    return np.asarray(shares / shares.sum())


def prior_offsets(shares: Values, held: Values) -> Values:
    return np.asarray(np.log(shares * len(shares)) - held)


def held_out_answers(folder: Path) -> Predictions:
    """Cross-validated ones if there are any, since they cover every training image."""
    for path in (folder / CROSS_VALIDATION, folder / PREDICTIONS):
        if (
            path.is_file()
            and (answers := Predictions.load(path).fair_only()).chances is not None
            and len(answers.labels)
        ):
            return answers
    raise UserError(
        f"{folder} keeps no held-out answers to choose an operating point from. Train it again, with "
        "finetune.yaml or with a split to score on."
    )


def _finding(answers: Predictions, ids: list[str], name: str, percent: float) -> tuple[int, float]:
    number = _number(name, ids)
    if not 1 <= percent < 100:
        raise UserError(
            f"The share of {name!r} to find is a percentage from 1 to under 100, not {percent:g}."
        )
    if (threshold := threshold_to_find(answers, number, percent)) is None:
        images = int((answers.labels == number).sum())
        raise UserError(
            f"{images} held-out images of {name!r} can show how to find at most "
            f"{100 * images // (images + 1)}% of it. Ask for that, or add images."
        )
    return number, threshold


def _being_right(answers: Predictions, shares: Values, percent: float) -> float:
    if not 1 <= percent <= 100:
        raise UserError(f"The share of right answers is a percentage from 1 to 100, not {percent:g}.")
    if (threshold := threshold_to_be_right(answers, image_weights(answers, shares), percent)) is None:
        raise UserError(f"At no score were {percent:g}% of the held-out answers right. Ask for less.")
    return threshold


def _number(name: str, ids: list[str]) -> int:
    if name not in ids:
        nearest = difflib.get_close_matches(name, ids, cutoff=0)
        raise UserError(f"The model has no class {name!r}. Nearest: {', '.join(map(repr, nearest))}.")
    return ids.index(name)


def _unused(word: str, ids: list[str]) -> str:
    """A class may be named "unknown" too."""
    return _unused(f"({word})", ids) if word in ids else word
