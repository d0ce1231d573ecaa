"""The probe: a linear head whose shrinkage, evidence and temperature are all chosen by cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from tdma_scale.probe import untried
from tdma_scale.probe.evidence import (
    DISCRIMINANT,
    ONE_RIDGE,
    Evidence,
    centred_text,
    from_images,
    from_joint_text,
    from_mapped_text,
    names_fit,
)
from tdma_scale.probe.folds import FOLDS, Numbers, deal_folds
from tdma_scale.probe.gaussian import Spread, class_means
from tdma_scale.probe.trials import Trial, plan_trials, questions_of
from tdma_scale.probe.weighing import weigh
from tdma_scale.results.predictions import Predictions

SHRINKAGES = (0.1, 0.03, 0.01, 0.003, 0.001, 0.0003)
LEAST_GAIN = 0.02  # of the loss, for which more evidence is taken in
LEAST_DROP = 0.01  # and in itself for a further part, which may cost a whole backbone
MOST_PARTS = 3
PLAIN_SHARE = 0.5  # of a head of several parts, that is the head of its best part and the text alone
FEWEST_TO_MAP = 30  # classes; with fewer, a map from their texts was seen to cost accuracy
MOST_TO_PAIR = 2000
NEVER = -1e4  # the logit of a class of which nothing is known
ROWS = 4096  # answered at a time
TEXT = "the class names"
ALL = -1  # the fold that holds nothing out


@dataclass(frozen=True)
class Examples:
    features: Tensor
    labels: Numbers
    groups: Numbers
    classes: int
    parts: Mapping[str, slice]  # the columns that are tried together, by name
    scales: Tensor  # each column is divided by its own
    text: Tensor | None = None  # each class's embedding, or zeros if its name is a code
    joint: bool = False  # whether the text lies in the space of the first part
    # With a feature augmentation: each row's mean over its draws, and one draw.
    augmented: tuple[Tensor, Tensor] | None = None
    # For a part that has learned from the images: by fold, the features of a twin that has not seen it.
    stand_ins: Mapping[str, Sequence[Tensor]] = field(default_factory=dict)


@dataclass(frozen=True)
class Probe:
    weight: Tensor
    bias: Tensor
    answers: Predictions  # to each image, by a head that did not see its fold
    compared: list[dict[str, object]] = field(default_factory=list)


@torch.no_grad()
def fit_probe(examples: Examples, seed: int, trusted: Numbers | None = None) -> Probe:
    """Rows that are not `trusted` are answered, but nothing is learned from them."""
    return _Search(examples, seed, np.arange(len(examples.labels)) if trusted is None else trusted).run()


def folds_of(examples: Examples, seed: int) -> Numbers:
    """Those that `fit_probe` holds out."""
    return deal_folds(examples.labels, examples.groups, np.random.default_rng(seed))


def _may_join(source: str, chosen: list[str]) -> bool:
    return bool(chosen) if source == TEXT else len(set(chosen) - {TEXT}) < MOST_PARTS


class _Search:
    """A source of evidence is a part of the features, or the text, which goes with the first part."""

    def __init__(self, examples: Examples, seed: int, trusted: Numbers) -> None:
        random, self._examples, self._trusted = np.random.default_rng([seed, 1]), examples, trusted
        self._folds = folds_of(examples, seed)
        self._trials = plan_trials(examples.labels, self._folds, trusted, random)
        self._whole = [trial for trial in self._trials if not trial.thinned]
        self._first = next(iter(examples.parts))
        self._spreads: dict[tuple[str, int], Spread] = {}
        self._scaled = lru_cache(1)(self._scale)
        self._shrinkages = dict.fromkeys(examples.parts, untried.SHRINKAGE)

    def run(self) -> Probe:
        weights, compared = self._choose() if self._trials else (self._untried(), [])
        labels, parts = self._examples.labels, []
        for fold in range(FOLDS):
            taught = self._taught(fold)
            weight, bias = self._head(weights, fold if len(taught) else ALL)
            for rows in torch.from_numpy(np.flatnonzero(self._folds == fold)).split(ROWS):
                features = self._examples.features[rows]
                for part, by_fold in self._examples.stand_ins.items():
                    features[:, self._columns(part)] = by_fold[fold][rows]
                own, logits = labels[rows.numpy()], features @ weight.T + bias
                found = Predictions.of(own.astype(np.int32), logits.double().softmax(1).numpy())
                parts.append(replace(found, fair=np.isin(own, labels[taught])))
        answers = Predictions.joined(parts).rows(self._folds.argsort(kind="stable").argsort())
        return Probe(*self._head(weights, ALL), answers, compared)

    def _untried(self) -> dict[str, Tensor]:
        examples, first, taught = self._examples, self._first, self._trusted
        features, images = self._scaled(first)[0], self._evidence(first, ALL, taught)
        distance = untried.held_out_distance(features, examples.labels, self._folds, taught)
        weights = untried.image_weights(images, distance)
        if not (examples.joint and self._may_use_text()):
            return {first: weights}
        means, counts = class_means(features, examples.labels, taught, examples.classes)
        text, seen = self._evidence(TEXT, ALL, taught), counts > 0
        return dict(
            zip((first, TEXT), untried.with_text(weights, images, text, means[seen], seen), strict=True)
        )

    def _choose(self) -> tuple[dict[str, Tensor], list[dict[str, object]]]:
        """Take the best part, and then whatever lowers the loss most, for as long as something does."""
        examples, parts = self._examples, self._examples.parts
        for part in parts:
            self._shrinkages[part] = min(SHRINKAGES, key=lambda one: self._loss_with(part, one))
        sources = [*parts, *[TEXT] * self._may_use_text()]
        terms = {source: self._terms(source, self._trials) for source in sources}
        questions = questions_of(self._trials, examples.labels, examples.classes)

        def tried(chosen: list[str]) -> tuple[dict[str, Tensor], float]:
            share, sizes = 1 / len(parts.keys() & chosen), [terms[source].shape[2] for source in chosen]
            start = [
                share * DISCRIMINANT if one in parts else torch.zeros(terms[one].shape[2]) for one in chosen
            ]
            weights, loss = weigh(torch.cat([terms[one] for one in chosen], 2), questions, torch.cat(start))
            return dict(zip(chosen, weights.split(sizes), strict=True)), loss

        chosen: list[str] = []
        losses: dict[str, tuple[int, float]] = {}
        split: dict[str, Tensor] = {}
        loss = np.inf
        while left := [one for one in sources if one not in chosen and _may_join(one, chosen)]:
            found = {source: tried([*chosen, source]) for source in left}
            losses |= {source: (len(chosen), result[1]) for source, result in found.items()}
            best = min(found, key=lambda source: found[source][1])
            least_drop = LEAST_DROP if best in parts else 0
            if found[best][1] > min((1 - LEAST_GAIN) * loss, loss - least_drop):
                break
            chosen.append(best)
            split, loss = found[best]
        if len(parts.keys() & chosen) > 1:
            # Further parts can know pictures that were taken together, and folds do not show that.
            plain = tried([one for one in chosen if one in (chosen[0], TEXT)])[0]
            split = {
                source: own.lerp(plain.get(source, 0 * own), PLAIN_SHARE) for source, own in split.items()
            }
        sharpness = self._sharpness(split)
        compared: list[dict[str, object]] = [
            {"evidence": source, "chosen": source in chosen, "added_to": step, "loss": round(value, 4)}
            | ({"shrinkage": self._shrinkages[source]} if source in parts else {})
            for source, (step, value) in sorted(losses.items(), key=lambda item: item[1])
        ]
        if examples.text is not None and TEXT not in sources:
            compared.append({"evidence": TEXT, "chosen": False, "added_to": 0, "loss": None})
        return {source: sharpness * own for source, own in split.items()}, compared

    def _may_use_text(self) -> bool:
        examples = self._examples
        if examples.text is None:
            return False
        features = self._scaled(self._first)[0]
        means, counts = class_means(features, examples.labels, self._trusted, examples.classes)
        seen = ((counts > 0) & examples.text.any(1)).nonzero()[:, 0]
        if not examples.joint:
            return len(seen) >= FEWEST_TO_MAP
        seen = seen[:: 1 + len(seen) // MOST_TO_PAIR]
        return names_fit(means[seen], centred_text(examples.text)[seen])

    def _loss_with(self, part: str, shrinkage: float) -> float:
        self._shrinkages[part] = shrinkage
        questions = questions_of(self._whole, self._examples.labels, self._examples.classes)
        terms = self._terms(part, self._whole)[..., :ONE_RIDGE]
        return weigh(terms, questions, DISCRIMINANT[:ONE_RIDGE])[1]

    def _sharpness(self, weights: dict[str, Tensor]) -> float:
        """One over the temperature that calibrates the answers, with every class as large as it really is."""
        logits = sum(self._terms(source, self._whole) @ own for source, own in weights.items())
        questions = questions_of(self._whole, self._examples.labels, self._examples.classes)
        return max(float(weigh(torch.as_tensor(logits)[..., None], questions, torch.ones(1))[0]), 0.01)

    def _head(self, weights: dict[str, Tensor], fold: int) -> tuple[Tensor, Tensor]:
        examples, taught = self._examples, self._taught(fold)
        weight, bias = (
            torch.zeros(examples.classes, examples.features.shape[1]),
            torch.zeros(examples.classes),
        )
        for source, own in weights.items():
            more, offset = self._evidence(source, fold, taught).head(own)
            weight[:, self._columns(source)] += more
            bias += offset
        known = torch.from_numpy(examples.labels[taught]).bincount(minlength=examples.classes) > 0
        if TEXT in weights and examples.text is not None:
            known |= examples.text.any(1)
        bias[~known] = NEVER
        return weight / examples.scales, bias

    def _terms(self, source: str, trials: list[Trial]) -> Tensor:
        def terms(trial: Trial) -> Tensor:
            features = self._features(self._part(source), trial.fold)[0][trial.asked]
            return self._evidence(source, trial.fold, trial.taught).terms(features)

        return torch.cat(list(map(terms, trials)))

    def _evidence(self, source: str, fold: int, taught: Numbers) -> Evidence:
        examples, part = self._examples, self._part(source)
        _, averaged, varied = self._features(part, fold)
        if (part, fold) not in self._spreads:
            self._spreads[part, fold] = Spread.of(varied, examples.labels, self._taught(fold))
        means, counts = class_means(averaged, examples.labels, taught, examples.classes)
        known = self._spreads[part, fold], self._shrinkages[part], means, counts
        if source != TEXT or examples.text is None:
            return from_images(*known)
        text = centred_text(examples.text)
        return (
            from_joint_text(known[0], means, counts, text)
            if examples.joint
            else from_mapped_text(*known, text)
        )

    def _features(self, part: str, fold: int) -> tuple[Tensor, ...]:
        if by_fold := self._examples.stand_ins.get(part):  # which are not augmented, so neither is the part
            return (self._scaled(part)[0] if fold == ALL else by_fold[fold],) * 3
        return self._scaled(part)

    def _scale(self, part: str) -> tuple[Tensor, ...]:
        """The part's columns of the plain, the averaged and the varied features."""
        examples, columns = self._examples, self._examples.parts[part]
        scales = examples.scales[columns]
        scaled = [
            rows[:, columns].contiguous() if (scales == 1).all() else rows[:, columns] / scales
            for rows in (examples.features, *(examples.augmented or ()))
        ]
        return tuple(scaled if examples.augmented else scaled * 3)

    def _taught(self, fold: int) -> Numbers:
        return self._trusted[self._folds[self._trusted] != fold]

    def _part(self, source: str) -> str:
        return self._first if source == TEXT else source

    def _columns(self, source: str) -> slice:
        return self._examples.parts[self._part(source)]
