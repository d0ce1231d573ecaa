"""The commands that put a trained model to use: `predict` and `export`."""

import json
import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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
    UnknownAbove,
    chosen_rules,
    load_backbone_plugins,
    print_csv,
    refuse_two_formats,
)
from tdma_scale.results.escaping import printable

if TYPE_CHECKING:
    from tdma_scale.inference.predicting import Prediction


class ExportFormat(StrEnum):
    TIMM = "timm"
    ONNX = "onnx"


class ExportPrecision(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"
    INT8 = "int8"


def predict(
    model: ModelFolder,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Image files, and folders of them.")],
    top: Annotated[int, Option(min=1, help="Labels to give for each image.")] = 1,
    as_json: AsJson = False,
    as_csv: AsCsv = False,
    priors: Priors = None,
    find: Find = None,
    right: Right = None,
    unknown_above: UnknownAbove = None,
    precision: PrecisionOption = Precision.AUTO,
    plugins: Plugins = None,
) -> None:
    """Label images. Those that cannot be read are listed at the end, and the exit status is then 1."""
    refuse_two_formats(as_json, as_csv)
    from tdma_scale.inference.predicting import Predictor, image_files, refuse_unlabelled
    from tdma_scale.shards.images import quiet_decoders
    from tdma_scale.terminal import progress_bar

    load_backbone_plugins(plugins)
    problems: dict[str, str] = {}
    rules, files = chosen_rules(model, priors, find, right, unknown_above), image_files(paths, problems)
    predictor, decides = (
        Predictor.of_folder(model, len(files), precision.value, rules),
        bool(rules and rules.decides),
    )
    # In a terminal the rows themselves show the progress.
    with quiet_decoders(), progress_bar(not sys.stdout.isatty()) as bar:
        rows = bar.track(predictor.predict(files, top, problems), len(files), description="predicting")
        if as_json:
            _print_json(rows)
        elif as_csv:
            _print_csv(rows, decides)
        else:
            _print_table(rows, max(len(printable(name.id)) for name in predictor.config.classes), decides)
    refuse_unlabelled(problems)


def export(
    model: ModelFolder,
    out: Annotated[Path, Argument(help="A new folder; for ONNX, also a file that ends in .onnx.")],
    kind: Annotated[ExportFormat, Option("--format", help="What to write.")] = ExportFormat.TIMM,
    precision: Annotated[
        ExportPrecision, Option(help="Of ONNX. auto: as `predict` computes.")
    ] = ExportPrecision.AUTO,
    images: Annotated[
        list[Path] | None, Option(metavar="PATH", help="Check it on these. Default: on the run's dataset.")
    ] = None,
    priors: Priors = None,
    find: Find = None,
    right: Right = None,
    unknown_above: UnknownAbove = None,
    plugins: Plugins = None,
) -> None:
    """Write a model that runs without this package, and check it against `predict` on real images."""
    rules = chosen_rules(model, priors, find, right, unknown_above)

    from tdma_scale.export.exporting import export_model
    from tdma_scale.export.trial_images import trial_images
    from tdma_scale.model.folder import load_model
    from tdma_scale.model.novelty import Known
    from tdma_scale.shards.images import quiet_decoders

    load_backbone_plugins(plugins)
    loaded, known = load_model(model), Known.load(model)
    with quiet_decoders():
        files = trial_images(model, images or [], many=precision == ExportPrecision.INT8)
        print(export_model(loaded, out, kind.value, precision.value, files=files, known=known, rules=rules))


def _print_json(rows: Iterable["Prediction"]) -> None:
    print("[", end="")
    for number, row in enumerate(rows):
        print(",\n " * (number > 0) + json.dumps(row.as_row()), end="")
    print("]")


def _print_csv(rows: Iterable["Prediction"], decides: bool) -> None:
    print_csv(
        ["path", "rank", "label", "score", *("novelty", "answer") * decides],
        (
            [row.path, rank, label, f"{score:.6f}", *(row.novelty, row.answer) * decides]
            for row in rows
            for rank, (label, score) in enumerate(zip(row.labels, row.scores, strict=True), 1)
        ),
    )


def _print_table(rows: Iterable["Prediction"], width: int, decides: bool) -> None:
    width = min(max(width, len("unknown" if decides else "label")), 40)
    print(f"{'answer':<{width}}  " * decides + f"{'label':<{width}}   score  path")
    for row in rows:
        for rank, (label, score) in enumerate(zip(row.labels, row.scores, strict=True)):
            answer, path = ("", "") if rank else (printable(row.answer or ""), printable(row.path))
            print(
                (
                    f"{answer:<{width}}  " * decides + f"{printable(label):<{width}}  {score:6.1%}  {path}"
                ).rstrip()
            )
