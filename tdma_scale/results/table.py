"""What a run or an evaluation prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.table import Column, Table

from tdma_scale.results.escaping import printable
from tdma_scale.results.metrics import ACCURACIES, FEWEST_IMAGES, Scores
from tdma_scale.terminal import remarks, results

MOST_CLASSES = 20


def print_scores(stages: Mapping[str, Scores]) -> None:
    """A row for each stage, and more of the last."""
    table = _table("stage", *ACCURACIES, "samples", "seconds")
    for stage, scores in stages.items():
        accuracies = ["-" if scores[name] is None else f"{scores[name]:.2f}" for name in ACCURACIES]
        table.add_row(stage, *accuracies, str(scores["samples"]), f"{scores['seconds']:.1f}")
    results.print(table)
    last, scores = list(stages.items())[-1]
    table = _table(f"{last} (95% range)", "all", "balanced", "macro F1", "ECE")
    for name, own in (("held out", scores), ("cross-validated", scores.get("cross_validated"))):
        if own and own["samples"]:
            spans = [with_interval(own, key) for key in ("all", "balanced", "macro_f1")]
            table.add_row(name, *spans, f"{own['ece']:.1f}")
    if table.rows:
        commonest = scores["commonest"] or scores["cross_validated"]["commonest"]
        table.add_row("the commonest class", f"{commonest['all']:.1f}", f"{commonest['balanced']:.1f}")
        results.print(table)


def with_interval(scores: Scores, name: str) -> str:
    low, high = scores["intervals"][name]
    return f"{scores[name]:.1f} ({low:.0f}–{high:.0f})"


def print_classes(classes: Sequence[dict[str, Any]]) -> None:
    """The worst of those that have images."""
    present = sorted((row for row in classes if row["support"]), key=lambda row: row["recall"])
    table = _table("class", "support", "precision", "recall", "taken for")
    for row in present[:MOST_CLASSES]:
        support = f"{row['support']}{'*' if row['too_few'] else ' '}"
        numbers = f"{row['precision']:.1f}", f"{row['recall']:.1f}"
        table.add_row(printable(row["id"]), support, *numbers, printable(row["taken_for"] or ""))
    results.print(table)
    if len(present) > MOST_CLASSES:
        results.print(
            f"These are the worst {MOST_CLASSES} of {len(present):,} classes. --csv classes gives all."
        )
    if any(row["too_few"] for row in present[:MOST_CLASSES]):
        results.print(f"* Under {FEWEST_IMAGES} images, which is too few to tell.")


def print_comparison(compared: Sequence[dict[str, Any]]) -> None:
    """What a probe tried."""
    table = _table("cross-validation tried", "on top of", "loss", "")
    for row in compared:
        verdict = "chosen" if row["chosen"] else "left out"
        if row["loss"] is None:
            table.add_row(row["evidence"], "", "", "not seen to fit the pictures")
            continue
        table.add_row(printable(row["evidence"]), f"{row['added_to']} chosen", f"{row['loss']:.3f}", verdict)
    if len(compared) > 1:
        remarks.print(table)


def _table(first: str, *numbers: str) -> Table:
    columns = [Column(name, justify="right", overflow="fold") for name in numbers]
    return Table(Column(first, overflow="fold"), *columns, box=box.SIMPLE_HEAD)
