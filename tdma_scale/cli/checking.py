"""The commands that hold a model against a dataset: `evaluate` and `audit`."""

import json
import time
from dataclasses import asdict, astuple
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tdma_scale.cli.model_options import (
    AsCsv,
    AsJson,
    Find,
    ModelFolder,
    Plugins,
    Precision,
    PrecisionOption,
    Priors,
    Right,
    chosen_rules,
    load_backbone_plugins,
    print_csv,
    refuse_two_formats,
)
from tdma_scale.errors import UserError
from tdma_scale.results.escaping import printable

if TYPE_CHECKING:
    from tdma_scale.inference.deciding import Rules
    from tdma_scale.inference.reader import Reader
    from tdma_scale.model.classifier import Classifier
    from tdma_scale.results.predictions import Predictions

DatasetPlace = Annotated[str, Argument(help="A dataset's folder or URL.")]
FeaturesDir = Annotated[Path | None, Option(help="The run's data.features_dir, if it had one.")]
SHOWN_SUSPECTS = 30


class Sheet(StrEnum):
    ANSWERS = "answers"
    CLASSES = "classes"
    CONFUSION = "confusion"


def evaluate(
    model: ModelFolder,
    dataset: DatasetPlace,
    split: Annotated[str | None, Option(help="Default: test, else val.")] = None,
    as_json: AsJson = False,
    sheet: Annotated[Sheet | None, Option("--csv", help="Print this table as CSV.")] = None,
    cross_validate: Annotated[
        bool, Option("--cross-validate", help="Score every training image, by new heads that did not see it.")
    ] = False,
    priors: Priors = None,
    find: Find = None,
    right: Right = None,
    precision: PrecisionOption = Precision.AUTO,
    features_dir: FeaturesDir = None,
    plugins: Plugins = None,
) -> None:
    """Score a model: over all images, over classes, and class by class."""
    refuse_two_formats(as_json, sheet)
    if cross_validate and (split or priors or find or right):
        raise UserError(
            "--cross-validate scores new heads on `train`. It takes no --split, --prior, --find or --right."
        )
    rules = chosen_rules(model, priors, find, right)

    from tdma_scale.results import metrics
    from tdma_scale.results.table import print_classes, print_scores
    from tdma_scale.shards.images import quiet_decoders

    loaded, reader = _open(model, dataset, precision, features_dir, plugins)
    manifest, classes, counts = reader.dataset.manifest, loaded.config.classes, loaded.config.train_counts
    with quiet_decoders():
        if cross_validate:
            from tdma_scale.inference.auditing import models_examples
            from tdma_scale.probe.fitting import fit_probe

            split, started = "train", time.perf_counter()
            classes, counts = manifest.classes, manifest.split(split).class_counts
            answers = fit_probe(models_examples(loaded, model, reader), seed=0).answers
            seconds = time.perf_counter() - started
        else:
            split = split or ("val" if "val" in manifest.splits and "test" not in manifest.splits else "test")
            answers, seconds = reader.evaluate(loaded, split, True, rules)
    ids, kept, answers = [name.id for name in classes], answers.fair_rows(), answers.fair_only()
    scores, by_class = metrics.scores(answers, counts, seconds), metrics.class_scores(answers, ids)
    costs = _costs(answers, rules, ids) if rules and rules.decides else {}
    if as_json:
        print(json.dumps(scores | costs | {"classes": by_class})[:-1], end=', "confusion": [')
        for number, row in enumerate(metrics.confusion_matrix(answers, len(ids))):  # as lists it is gigabytes
            print(", " * (number > 0) + json.dumps(row.tolist()), end="")
        print("]}")
    elif sheet == Sheet.CLASSES:
        print_csv(by_class[0], (row.values() for row in by_class))
    elif sheet == Sheet.CONFUSION:
        matrix = metrics.confusion_matrix(answers, len(ids))
        print_csv(["label", *ids], ([name, *row.tolist()] for name, row in zip(ids, matrix, strict=True)))
    elif sheet == Sheet.ANSWERS:
        paths = reader.dataset.origins(split).paths
        columns = [paths[row] for row in kept], answers.labels, answers.predicted, answers.confidence
        rows = zip(*columns, strict=True)
        print_csv(
            ["path", "label", "predicted", "score"], ((p, ids[a], ids[b], f"{s:.6f}") for p, a, b, s in rows)
        )
    else:
        print_scores({model.resolve().name: scores})
        print_classes(by_class)
        _print_costs(costs)


def audit(
    model: ModelFolder,
    dataset: DatasetPlace,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    features_dir: FeaturesDir = None,
    plugins: Plugins = None,
) -> None:
    """List the training images whose label is likely wrong, the likeliest first."""
    refuse_two_formats(as_json, as_csv)
    from tdma_scale.inference import auditing
    from tdma_scale.shards.images import quiet_decoders

    loaded, reader = _open(model, dataset, Precision.AUTO, features_dir, plugins)
    with quiet_decoders():
        found = auditing.audit(loaded, model, reader)
    if as_json:
        print(json.dumps(list(map(asdict, found))))
    elif as_csv:
        print_csv(["path", "label", "suggested", "score"], map(astuple, found))
    else:
        print(f"{len(found):,} of {len(reader.dataset.index('train')):,} training labels are in doubt.")
        for one in found[:SHOWN_SUSPECTS]:
            print(printable(f"{one.score:4.0%}  {one.path}: {one.suggested}, not {one.label}"))
        if found:
            print("--csv gives all. Mend its `label` column, and pass the file to `shard --relabel`.")


def _open(
    model: Path, dataset: str, precision: Precision, features_dir: Path | None, plugins: Plugins
) -> tuple["Classifier", "Reader"]:
    from tdma_scale.distributed.processes import Processes
    from tdma_scale.inference.reader import Reader
    from tdma_scale.model.folder import load_model
    from tdma_scale.shards.dataset import open_dataset

    load_backbone_plugins(plugins)
    reader = Reader(
        open_dataset(dataset),
        Processes(),
        16,
        features_dir=features_dir and features_dir.expanduser(),
        precision=precision.value,
    )
    return load_model(model), reader


def _costs(answers: "Predictions", rules: "Rules", ids: list[str]) -> dict[str, Any]:
    """What the operating point, which was chosen on other images, gives on these."""
    import numpy as np

    from tdma_scale.results.operating import cost_of_finding, cost_of_passing_on

    alike = np.ones(len(answers.labels))
    if rules.sought is not None:
        return {
            "finding": {ids[rules.sought]: cost_of_finding(answers, alike, rules.sought, rules.threshold)}
        }
    return {"answering": cost_of_passing_on(answers, alike, rules.threshold)}


def _print_costs(costs: dict[str, Any]) -> None:
    for name, cost in costs.get("finding", {}).items():
        alarms = f"{cost['false_alarms']:.1f}% of the other images"
        print(f"It finds {cost['found']:.1f}% of {printable(name)}, and takes {alarms} for it.")
    if cost := costs.get("answering"):
        print(f"It answers {cost['answered']:.1f}% of the images, and {cost['right']:.1f}% of those rightly.")
