"""The commands that work from a recipe."""

from pathlib import Path
from typing import Annotated

import typer

from tdma_scale.errors import UserError

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a bundled recipe's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as stages.crt.lr=0.1.")
]


def train(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Run a recipe's stages. The same command again resumes."""
    from tdma_scale.recipe.loading import load_recipe

    loaded = load_recipe(recipe, overrides or [])

    from tdma_scale.engine.launch.joining import leaving
    from tdma_scale.engine.run import run

    with leaving():
        run(loaded)


def embed(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Build a recipe's Δ bank ahead of training."""
    from tdma_scale.recipe.loading import load_recipe
    from tdma_scale.recipe.schema import NO_ENCODER

    loaded = load_recipe(recipe, overrides or [])

    if loaded.text.encoder == NO_ENCODER:
        raise UserError("This recipe uses no text, so it has no bank to build.")

    from tdma_scale.runs.banks import recipe_bank
    from tdma_scale.runs.datasets import download_if_missing, recipe_dataset

    download_if_missing(loaded.data)
    bank = recipe_bank(loaded, recipe_dataset(loaded.data).manifest.classes)
    classes, variants, width = bank.deltas.shape
    print(f"{classes} classes × {variants} variants × {width}: {bank.path}")


def recipes(
    name: Annotated[str | None, typer.Argument(help="The bundled file to print or copy.")] = None,
    destination: Annotated[Path | None, typer.Argument(help="The file or folder to copy it to.")] = None,
) -> None:
    """List the bundled recipes, sweeps and launch files; or print or copy one."""
    from tdma_scale.recipe.files import BUNDLED, bundled_files, locate

    if name is None:
        for file in bundled_files():
            lines = (BUNDLED / file).read_text(encoding="utf-8").splitlines()
            print(f"{file:<34}{next(line for line in lines if line.startswith('# '))[2:]}")
        return
    source = locate(name, BUNDLED)
    if destination is None:
        print(source.read_text(encoding="utf-8"), end="")
        return
    target = destination / source.name if destination.is_dir() else destination
    if target.exists(follow_symlinks=False):
        raise UserError(f"{target} exists. Name another destination.")
    target.write_bytes(source.read_bytes())
    print(target)


def demo(
    output: Annotated[Path, typer.Option(help="Where the data and the run go.")] = Path("runs/demo"),
) -> None:
    """Shard, embed, train and report, on long-tailed digits."""
    from tdma_scale.data.digits import shard_digits
    from tdma_scale.engine.run import run
    from tdma_scale.recipe.files import BUNDLED, read_yaml
    from tdma_scale.recipe.loading import build_recipe
    from tdma_scale.recipe.trees import merge

    shard_digits(output / "data")
    places = {"output": str(output), "data": {"root": str(output / "data")}}
    run(build_recipe(merge(read_yaml(BUNDLED / "demo.yaml"), places)))
