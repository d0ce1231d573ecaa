"""What a run's held-out answers suggest doing next. Every list is short, however many classes there are."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tdma_scale.inference.deciding import class_shares, prior_offsets
from tdma_scale.report.contents import Confusion, RunData, surest_mistakes, worst_confusions
from tdma_scale.results import metrics, operating
from tdma_scale.results.predictions import Predictions
from tdma_scale.results.suspicion import suspects

LISTED, PICTURES = 10, 5
RIGHT, FOUND = (90, 95, 98), (80, 90, 95)  # percentages
MORE_IMAGES = 20
LEARNING_RATE = 1 / 3  # errors fall about as images to the minus this: a rule of thumb, used only to rank


@dataclass(frozen=True)
class Advice:
    unscored: int  # classes that have no figure
    split: str  # whose images the answers are to
    cross_validated: bool
    classes: list[dict[str, Any]]  # all that have images there, the worst first
    worst: list[tuple[dict[str, Any], list[int]]]  # with their surest mistakes
    confusions: list[Confusion]
    suspects: list[tuple[int, int, int, float]] | None  # sample, label, suggested, score
    doubted: int
    wanting: list[dict[str, Any]]
    priors: dict[str, metrics.Scores]
    answering: list[dict[str, float]]
    finding: list[dict[str, float]]


def advise(run: RunData) -> Advice | None:
    """From cross-validation if there was any, since that has a figure for the rarest class too."""
    last = run.stages[-1]
    crossed = last.cross_validated is not None and len(last.cross_validated.fair_rows()) > 0
    every = last.cross_validated if crossed and last.cross_validated else last.predictions
    answers, samples = every.fair_only(), every.fair_rows()
    if not len(answers.labels):
        return None
    ids, wrong = [name.id for name in run.classes], surest_mistakes(answers)
    rows = [row | {"number": number} for number, row in enumerate(metrics.class_scores(answers, ids))]
    classes = sorted(
        (row for row in rows if row["support"]), key=lambda row: (row["recall"], -row["support"])
    )
    worst = [
        (row, samples[wrong[answers.labels[wrong] == row["number"]][:PICTURES]].tolist())
        for row in classes[:LISTED]
        if row["recall"] < 100
    ]
    doubts = suspects(every) if crossed else []
    listed = [(row, int(every.labels[row]), *rest) for row, *rest in doubts[:LISTED]]
    sought = [row["number"] for row in classes if row["recall"] < 100 and not row["too_few"]][:PICTURES]
    has_chances = answers.chances is not None and run.log_prior is not None
    return Advice(
        len(rows) - len(classes),
        "train" if crossed else str(run.split),
        crossed,
        classes,
        worst,
        [
            replace(one, samples=samples[one.samples].tolist())
            for one in worst_confusions(answers, len(ids), LISTED)
        ],
        listed if crossed else None,  # type: ignore[arg-type]
        len(doubts),
        _wanting(rows, run.train_counts),
        _priors(run, last.predictions if run.split else answers) if has_chances else {},
        *(_operating_points(run, answers, sought) if has_chances else ([], [])),
    )


def _wanting(classes: list[dict[str, Any]], counts: list[int]) -> list[dict[str, Any]]:
    def gain(row: dict[str, Any]) -> float:
        # Smoothed, since a class of two that has both right is still likely to want more.
        error = ((100 - row["recall"]) / 100 * row["support"] + 0.5) / (row["support"] + 1)
        images = counts[row["number"]]
        return float(error * (1 - (images / (images + MORE_IMAGES)) ** LEARNING_RATE))

    return sorted(classes, key=gain, reverse=True)[: min(LISTED, max(1, len(classes) // 2))]


def _priors(run: RunData, answers: Predictions) -> dict[str, metrics.Scores]:
    assert run.log_prior is not None
    offsets = {prior: prior_offsets(shares, run.log_prior) for prior, shares in _shares(run).items()}
    return {
        prior: metrics.scores(answers.shifted(own), run.train_counts, 0) for prior, own in offsets.items()
    }


def _shares(run: RunData) -> dict[str, np.ndarray]:
    ids = [name.id for name in run.classes]
    return {prior: class_shares(prior, ids, run.train_counts) for prior in ("balanced", "training")}


def _operating_points(
    run: RunData, answers: Predictions, sought: list[int]
) -> tuple[list[dict[str, float]], list[dict[str, float]]]:
    assert run.log_prior is not None
    answering: list[dict[str, Any]] = []
    for prior, shares in _shares(run).items():
        own, weights = (
            answers.shifted(prior_offsets(shares, run.log_prior)),
            operating.image_weights(answers, shares),
        )
        answering += [
            {"prior": prior, "asked": percent} | operating.cost_of_passing_on(own, weights, least)
            for percent in RIGHT
            if (least := operating.threshold_to_be_right(own, weights, percent)) is not None
        ]
    weights = operating.image_weights(answers, np.exp(run.log_prior))
    finding = [
        {"number": one, "asked": percent} | operating.cost_of_finding(answers, weights, one, least)
        for one in sought
        for percent in FOUND
        if (least := operating.threshold_to_find(answers, one, percent)) is not None
    ]
    return answering, finding
