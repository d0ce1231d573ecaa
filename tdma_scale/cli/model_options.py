"""The arguments that the commands which use a trained model share."""

import csv
import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tdma_scale.errors import UserError
from tdma_scale.results.escaping import spreadsheet_text

if TYPE_CHECKING:
    from tdma_scale.inference.deciding import Rules


class Precision(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"


ModelFolder = Annotated[Path, Argument(help="A stage's folder, such as runs/demo/crt.")]
Plugins = Annotated[
    list[Path] | None, Option("--plugin", help="The file that registers a backbone of your own.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]
AsCsv = Annotated[bool, Option("--csv", help="Print CSV.")]
PrecisionOption = Annotated[Precision, Option(help="auto: as the model was scored in training. fp32: exact.")]
Priors = Annotated[
    list[str] | None,
    Option(
        "--prior",
        metavar="PRIOR",
        help="How common the classes are: balanced, training, or CLASS=PERCENT. Repeats.",
    ),
]
Find = Annotated[
    list[str] | None,
    Option(metavar="CLASS=PERCENT", help="Answer this class readily enough to find that much of it."),
]
Right = Annotated[
    float | None,
    Option(metavar="PERCENT", help="Answer only where that many answers are right, and otherwise `unsure`."),
]
UnknownAbove = Annotated[
    float | None, Option(metavar="LEVEL", help="Answer `unknown` above this novelty, such as 0.95.")
]


def chosen_rules(
    model: Path,
    priors: list[str] | None,
    find: list[str] | None,
    right: float | None,
    unknown_above: float | None = None,
) -> "Rules | None":
    from tdma_scale.inference.deciding import Wishes, rules_for

    named = priors is not None and len(priors) == 1 and "=" not in priors[0]
    prior = priors[0] if priors and named else _percentages(priors, "--prior")
    return rules_for(Wishes(prior, _percentages(find, "--find"), right, unknown_above), model)


def load_backbone_plugins(plugins: list[Path] | None) -> None:
    if plugins:
        from tdma_scale.plugins.files import load_plugins

        load_plugins(plugins)


def refuse_two_formats(as_json: object, as_csv: object) -> None:
    if as_json and as_csv:
        raise UserError("Choose one of --json and --csv.")


def print_csv(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    for row in (part for parts in ([headings], rows) for part in parts):
        writer.writerow([spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row])


def _percentages(given: list[str] | None, option: str) -> dict[str, float] | None:
    found = {}
    for entry in given or []:
        name, _, number = entry.rpartition("=")
        try:
            found[name.strip()] = float(number.strip().removesuffix("%") if name else "")
        except ValueError:
            raise UserError(
                f"{option} takes a class and a percentage, as in crack=95, not {entry!r}."
            ) from None
    return found or None
