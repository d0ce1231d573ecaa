"""On the photo sets: calibration, telling strangers, and finding planted labels beside cleanlab."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_predict

from benchmarks.photo_features import SEEDS, PhotoSet, kept_sets, print_table
from tdma_scale.probe.familiarity import fit_known
from tdma_scale.probe.fitting import Examples, fit_probe
from tdma_scale.probe.second_round import audited_answers
from tdma_scale.results.metrics import calibration
from tdma_scale.results.predictions import Predictions
from tdma_scale.results.suspicion import suspects

PLANTED, LOOKED_AT, LEVEL = 0.03, 1.5, 0.95
Figures = Iterator[tuple[str, float]]


def calibrating(photos: PhotoSet) -> Figures:
    for seed in SEEDS:
        probe = fit_probe(photos.train, seed)
        chances = (photos.test @ probe.weight.T + probe.bias).double().softmax(1).numpy()
        yield "calibration error", 100 * calibration(Predictions.of(photos.test_labels, chances))[2]


def strangers(photos: PhotoSet, others: torch.Tensor) -> Figures:
    def novelty(examples: Examples, features: torch.Tensor) -> np.ndarray:
        return fit_known(examples.features, examples.labels, examples.groups).novelty(features.numpy())

    own, rare = novelty(photos.train, photos.test), np.isin(photos.test_labels, photos.rarest_third())
    foreign = np.arange(len(own) + len(others)) >= len(own)
    yield "AUROC, other sets", 100 * roc_auc_score(foreign, np.append(own, novelty(photos.train, others)))
    for left_out in np.array_split(
        np.random.default_rng(0).permutation(len(photos.names)), min(5, len(photos.names))
    ):
        known = photos.only(np.flatnonzero(~np.isin(photos.train.labels, left_out)))
        found = roc_auc_score(np.isin(photos.test_labels, left_out), novelty(known, photos.test))
        yield "AUROC, classes left out", 100 * found
    yield f"rarest third above {LEVEL}", 100 * float((own[rare] > LEVEL).mean())
    yield f"other classes above {LEVEL}", 100 * float((own[~rare] > LEVEL).mean())


def wrong_labels(photos: PhotoSet) -> Figures:
    true, classes = photos.train.labels, len(photos.names)
    for seed in SEEDS:
        random, labels = np.random.default_rng(seed), true.copy()
        planted = random.choice(len(true), round(PLANTED * len(true)), replace=False)
        labels[planted] = (true[planted] + random.integers(1, classes, len(planted))) % classes
        examples = replace(photos.train, labels=labels)
        lists = {"audit": [row for row, *_ in suspects(audited_answers(examples))]}
        if find_spec("cleanlab"):
            lists["cleanlab"] = cleanlabs(examples)
        innocent = (labels == true) & np.isin(true, photos.rarest_third())
        for name, rows in lists.items():
            listed = np.isin(np.arange(len(true)), rows[: round(LOOKED_AT * len(planted))])
            yield f"planted labels found, {name}", 100 * float(listed[planted].mean())
            yield f"sound rare images listed, {name}", 100 * float(listed[innocent].mean())


def cleanlabs(examples: Examples) -> list[int]:
    """Its ranking of all images, from a class-weighted logistic regression on the same features."""
    from cleanlab.rank import get_label_quality_scores

    head = LogisticRegression(class_weight="balanced", max_iter=300)
    with warnings.catch_warnings(action="ignore"):  # about classes of under five images
        chances = cross_val_predict(head, examples.features.numpy(), examples.labels, method="predict_proba")
    return get_label_quality_scores(examples.labels, chances).argsort().tolist()


def main() -> None:
    sets, rows = kept_sets(__doc__), defaultdict(lambda: defaultdict(list))
    for name, photos in sets.items():
        others = torch.cat([other.test for other in sets.values() if other is not photos])
        for title, value in (*calibrating(photos), *strangers(photos, others), *wrong_labels(photos)):
            rows[title][name].append(value)
    print_table(sets, rows)


if __name__ == "__main__":
    main()
