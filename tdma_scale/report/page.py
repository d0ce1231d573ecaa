"""The HTML report: one file, with no scripts and nothing to fetch."""

import base64
from collections.abc import Sequence
from pathlib import Path

import jinja2

from tdma_scale.report import plots
from tdma_scale.report.advice import advise
from tdma_scale.report.contents import RunData
from tdma_scale.results.escaping import printable
from tdma_scale.results.metrics import ACCURACIES, FEWEST_IMAGES, shot_groups
from tdma_scale.results.table import with_interval


def render_report(runs: Sequence[RunData], digest: str) -> str:
    scored = [run for run in runs if run.split]
    stepped = any(stage.log for run in runs for stage in run.stages)
    figures = {"Classifier norms": plots.svg(plots.norms, runs)} if stepped else {}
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
    environment.filters["printable"] = printable
    return environment.get_template("report.html").render(
        runs=runs,
        digest=digest,
        accuracies=ACCURACIES,
        shot_groups=shot_groups,
        figures=figures,
        curves=plots.svg(plots.curves, runs, panels=3) if stepped else None,
        advice={run.name: advise(run) for run in runs},
        with_interval=with_interval,
        fewest=FEWEST_IMAGES,
        text_maps={run.name: plots.svg(plots.text_map, run.text, height=5.6) for run in runs if run.text},
        settings=differing if len(runs) > 1 else list(keys),
    )
