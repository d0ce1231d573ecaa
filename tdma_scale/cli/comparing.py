"""The commands that compare runs: `sweep` and `report`."""

import os
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tdma_scale.cli.training import Overrides
from tdma_scale.errors import UserError


class TableFormat(StrEnum):
    MARKDOWN = "markdown"
    CSV = "csv"
    LATEX = "latex"


def sweep(
    name: Annotated[str, Argument(metavar="SWEEP", help="A YAML file, or a bundled sweep's name.")],
    overrides: Overrides = None,
    kind: Annotated[
        TableFormat, Option("--format", help="Of the printed table. All three are saved.")
    ] = TableFormat.MARKDOWN,
) -> None:
    """Run a grid of recipes over seeds, and print its table. The same command again resumes."""
    from tdma_scale.recipe.sweeps import load_sweep
    from tdma_scale.terminal import remarks

    loaded = load_sweep(name, overrides or [])
    if loaded.shadowed:
        remarks.print(f"Rows and columns that set {', '.join(loaded.shadowed)} keep their own values.")

    from tdma_scale.engine.launch.joining import leaving
    from tdma_scale.engine.sweeping import prepare_sweep, run_sweep
    from tdma_scale.results.sweep_table import FORMATS, render_tables
    from tdma_scale.runs.sweep_tables import write_tables
    from tdma_scale.shards.sources.samples import itemise

    is_main = os.environ.get("RANK", "0") == "0"
    with leaving():
        outcomes, failures = run_sweep(prepare_sweep(loaded) if is_main else loaded)
    if is_main:
        tables = render_tables(outcomes)
        print(tables[FORMATS[kind][0]], end="")
        write_tables(loaded.output, tables)
    if failures:
        raise UserError(
            f"{len(failures)} of {len(outcomes)} cells failed. The same command tries them again.\n"
            + itemise(failures)
        )


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="Runs' output folders.")],
    output: Annotated[
        Path | None, Option(help="Default: the run's report.html, or comparison.html for several runs.")
    ] = None,
) -> None:
    """Write one self-contained HTML page about a run, or one that compares several."""
    from tdma_scale.report.gathering import write_report
    from tdma_scale.runs.files import REPORT

    output = output or (runs[0] / REPORT if len(runs) == 1 else Path("comparison.html"))
    if output.is_dir():
        output = output / REPORT
    write_report(runs, output)
    print(output)
