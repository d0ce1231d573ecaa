"""The commands that use a trained model: `evaluate`, `predict` and `export`."""

import csv
import json
import sys
from collections.abc import Iterable
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from tdma_scale.errors import UserError
from tdma_scale.results.escaping import printable, spreadsheet_text

if TYPE_CHECKING:
    from tdma_scale.inference.predicting import Prediction

ModelFolder = Annotated[Path, Argument(help="A stage's folder, such as runs/demo/crt.")]
Plugins = Annotated[
    list[Path] | None, Option("--plugin", help="The file that registers a backbone of your own.")
]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


class Precision(StrEnum):
    AUTO = "auto"
    FP32 = "fp32"


PrecisionOption = Annotated[Precision, Option(help="auto: as the model was scored in training. fp32: exact.")]


class ExportFormat(StrEnum):
    TIMM = "timm"
    ONNX = "onnx"


def evaluate(
    model: ModelFolder,
    dataset: Annotated[str, Argument(help="A dataset's folder or URL.")],
    split: Annotated[str | None, Option(help="Default: test, else val.")] = None,
    as_json: AsJson = False,
    precision: PrecisionOption = Precision.AUTO,
    plugins: Plugins = None,
) -> None:
    """Score a model: all images, and many-, medium- and few-shot classes."""
    from tdma_scale.distributed.processes import Processes
    from tdma_scale.inference.reader import Reader
    from tdma_scale.model.folder import load_model
    from tdma_scale.results.table import print_scores
    from tdma_scale.shards.dataset import open_dataset
    from tdma_scale.shards.images import quiet_decoders

    _load(plugins)
    opened, loaded = open_dataset(dataset), load_model(model)
    splits = opened.manifest.splits
    split = split or ("val" if "val" in splits and "test" not in splits else "test")
    reader = Reader(opened, Processes(), workers=16, precision=precision.value)
    with quiet_decoders():
        predictions, seconds = reader.evaluate(loaded, split, final=True)
    scores = predictions.scores(loaded.config.train_counts, seconds)
    if as_json:
        print(json.dumps(scores))
    else:
        print_scores({model.resolve().name: scores})


def predict(
    model: ModelFolder,
    paths: Annotated[list[Path], Argument(metavar="PATH...", help="Image files, and folders of them.")],
    top: Annotated[int, Option(min=1, help="Labels to give for each image.")] = 1,
    as_json: AsJson = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    precision: PrecisionOption = Precision.AUTO,
    plugins: Plugins = None,
) -> None:
    """Label images. Those that cannot be read are listed at the end, and the exit status is then 1."""
    if as_json and as_csv:
        raise UserError("Choose one of --json and --csv.")
    from tdma_scale.inference.predicting import Predictor, image_files, refuse_unlabelled
    from tdma_scale.shards.images import quiet_decoders
    from tdma_scale.terminal import progress_bar

    _load(plugins)
    problems: dict[str, str] = {}
    files = image_files(paths, problems)
    predictor = Predictor.of_folder(model, len(files), precision.value)
    # In a terminal the rows themselves show the progress.
    with quiet_decoders(), progress_bar(not sys.stdout.isatty()) as bar:
        rows = bar.track(predictor.predict(files, top, problems), len(files), description="predicting")
        if as_json:
            _print_json(rows)
        elif as_csv:
            _print_csv(rows)
        else:
            _print_table(rows, max(len(printable(name.id)) for name in predictor.classes))
    refuse_unlabelled(problems)


def export(
    model: ModelFolder,
    out: Annotated[Path, Argument(help="A new folder; for ONNX, also a file that ends in .onnx.")],
    kind: Annotated[ExportFormat, Option("--format", help="What to write.")] = ExportFormat.TIMM,
    plugins: Plugins = None,
) -> None:
    """Write a model that runs without this package, and check that it gives the same logits."""
    from tdma_scale.export.exporting import export_model
    from tdma_scale.model.folder import load_model

    _load(plugins)
    print(export_model(load_model(model), out, kind.value))


def _load(plugins: list[Path] | None) -> None:
    if plugins:
        from tdma_scale.plugins.files import load_plugins

        load_plugins(plugins)


def _print_json(rows: Iterable["Prediction"]) -> None:
    print("[", end="")
    for number, row in enumerate(rows):
        print(",\n " * (number > 0) + json.dumps(asdict(row)), end="")
    print("]")


def _print_csv(rows: Iterable["Prediction"]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "rank", "label", "score"])
    for row in rows:
        for rank, (label, score) in enumerate(zip(row.labels, row.scores, strict=True), 1):
            writer.writerow([spreadsheet_text(row.path), rank, spreadsheet_text(label), f"{score:.6f}"])


def _print_table(rows: Iterable["Prediction"], width: int) -> None:
    width = min(max(width, len("label")), 40)
    print(f"{'label':<{width}}   score  path")
    for row in rows:
        for rank, (label, score) in enumerate(zip(row.labels, row.scores, strict=True)):
            print(
                f"{printable(label):<{width}}  {score:6.1%}  {'' if rank else printable(row.path)}".rstrip()
            )
