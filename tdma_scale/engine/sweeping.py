"""Runs a sweep's cells one after another. A stage that several have in common is trained once."""

import traceback
from collections import defaultdict
from dataclasses import replace

from tdma_scale.distributed.processes import failed_alike
from tdma_scale.engine.run import run
from tdma_scale.errors import UserError
from tdma_scale.recipe.sweeps import Cell, Sweep
from tdma_scale.results.metrics import Scores
from tdma_scale.results.sweep_table import FORMATS, Outcome, render_tables
from tdma_scale.runs.files import RunFiles
from tdma_scale.runs.migration import began_as_version_1, cropping
from tdma_scale.runs.record import settings_record
from tdma_scale.runs.sweep_tables import check_tables, recognise_tables
from tdma_scale.terminal import remarks


def prepare_sweep(sweep: Sweep) -> Sweep:
    """On the first rank: see that the tables can be saved, and take up a sweep that version 1 began."""
    old = [cell for cell in sweep.cells if began_as_version_1(RunFiles(cell.recipe.output_folder))]
    if old:
        finished = [(cell, RunFiles(cell.recipe.output_folder)) for cell in old]
        outcomes = [
            _outcome(
                cell, files.stage_result(cell.stage)["scores"] if files.is_finished(cell.stage) else None
            )
            for cell, files in finished
        ]
        recognise_tables(sweep.output, render_tables(outcomes))
        # Or its new cells would see other pixels than those that they are compared with.
        sweep = replace(sweep, cells=[replace(cell, recipe=cropping(cell.recipe)) for cell in sweep.cells])
    check_tables(sweep.output, [file for file, _ in FORMATS.values()])
    return sweep


def run_sweep(sweep: Sweep) -> tuple[list[Outcome], dict[str, str]]:
    """Each cell's outcome, and why those that failed did."""
    relatives = defaultdict(list)
    for cell in sweep.cells:
        relatives[_first_stage(cell)].append(cell.recipe.output_folder)
    outcomes, failures = [], {}
    for number, cell in enumerate(sweep.cells, 1):
        remarks.print(f"Cell {number} of {len(sweep.cells)}: {cell.name}")
        scores = None
        try:
            scores = run(cell.recipe, relatives[_first_stage(cell)], quiet=True)["stages"][cell.stage]
        except Exception as error:
            if not failed_alike(error):
                raise  # the other ranks know nothing of it, and would wait for this one for ever
            expected = isinstance(error, UserError | OSError)
            failures[cell.name] = str(error) if expected else f"{type(error).__name__}: {error}"
            remarks.print(f"Failed: {error}" if expected else traceback.format_exc())
        outcomes.append(_outcome(cell, scores))
    return outcomes, failures


def _outcome(cell: Cell, scores: Scores | None) -> Outcome:
    return Outcome(cell.row, cell.column, cell.recipe.seed, scores, cell.baseline, cell.paper)


def _first_stage(cell: Cell) -> str:
    return repr(settings_record(cell.recipe, next(iter(cell.recipe.stages))))
