"""The `tdma-scale` command. Its modules import heavy packages inside commands, so `--help` is quick."""

import sys
from collections.abc import Callable

import typer

from tdma_scale.cli import checking, comparing, datasets, models, sharding, training
from tdma_scale.cli.errors import reporting_mistakes

app = typer.Typer(
    help="Long-tailed image classification with text-driven manifold augmentation.",
    no_args_is_help=True,
    rich_markup_mode=None,  # rich would double the time that --help takes
    context_settings={"max_content_width": 120},
    add_completion=False,
    pretty_exceptions_enable=False,
)
_COMMANDS: list[Callable[..., None]] = [
    *(training.demo, sharding.shard, datasets.index, datasets.inspect, datasets.verify),
    *(training.recipes, training.embed, training.train, comparing.sweep),
    *(checking.evaluate, checking.audit, models.predict, models.export, comparing.report),
]
for _command in _COMMANDS:
    app.command()(_command)


def main() -> None:
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    with reporting_mistakes():
        app()
