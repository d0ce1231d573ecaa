"""The HTML report: one file, with no scripts and nothing to fetch."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from tdma_scale.report import plots
from tdma_scale.report.contents import RunData
from tdma_scale.results.metrics import ACCURACIES, shot_groups


def render_report(runs: Sequence[RunData], digest: str) -> str:
    scored = [run for run in runs if run.split]
    figures = {"Classifier norms": plots.svg(plots.norms, runs)}
    if scored:
        figures = {
            "Many, medium and few": plots.svg(plots.groups, scored),
            "Class frequency against accuracy": plots.svg(plots.frequency, scored),
            **figures,
            "Calibration": plots.svg(plots.reliability, scored),
        }
    keys = dict.fromkeys(key for run in runs for key in run.recipe)
    differing = [key for key in keys if len({repr(run.recipe.get(key)) for run in runs}) > 1]
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    return environment.get_template("report.html").render(
        runs=runs,
        digest=digest,
        accuracies=ACCURACIES,
        shot_groups=shot_groups,
        figures=figures,
        curves=plots.svg(plots.curves, runs, panels=3),
        text_maps={run.name: plots.svg(plots.text_map, run.text, height=5.6) for run in runs if run.text},
        settings=differing if len(runs) > 1 else list(keys),
    )
