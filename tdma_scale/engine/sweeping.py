"""Runs a sweep's cells one after another. A stage that several have in common is trained once."""

import traceback
from collections import defaultdict

from tdma_scale.distributed.processes import failed_alike
from tdma_scale.engine.run import run
from tdma_scale.errors import UserError
from tdma_scale.recipe.sweeps import Cell, Sweep
from tdma_scale.results.sweep_table import Outcome
from tdma_scale.runs.record import settings_record
from tdma_scale.terminal import remarks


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
        outcomes.append(Outcome(cell.row, cell.column, cell.recipe.seed, scores, cell.baseline, cell.paper))
    return outcomes, failures


def _first_stage(cell: Cell) -> str:
    return repr(settings_record(cell.recipe, next(iter(cell.recipe.stages))))
