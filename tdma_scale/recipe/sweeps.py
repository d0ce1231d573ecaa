"""A sweep file: one recipe varied by rows, columns and seeds."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from tdma_scale.errors import UserError
from tdma_scale.recipe.files import locate, read_with_bases
from tdma_scale.recipe.loading import LONGEST_NAME, build_recipe, check_keys, settings, structured
from tdma_scale.recipe.schema import Recipe, as_list
from tdma_scale.recipe.trees import Tree, dotted, merge, nested, overridden, parse_overrides


@dataclass
class Row:
    set: dict[str, Any] = field(default_factory=dict)  # recipe keys, nested or dotted
    seeds: list[int] | None = None  # null: the sweep's
    columns: list[str] | None = None  # null: all
    stage: str | None = None  # whose scores the table shows; null: the sweep's
    baseline: str | None = None  # null: the sweep's
    paper: dict[str, list[float]] = field(default_factory=dict)  # by column: all, many, medium, few


@dataclass
class SweepFile:
    recipe: str = ""
    output: str = ""  # default: runs/<the sweep's name>
    seeds: list[int] = field(default_factory=lambda: [0, 1, 2])
    stage: str | None = None  # null: each recipe's last
    baseline: str | None = None  # null: the first row
    plugins: Any = None  # added to the recipe's
    set: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)  # each one's recipe keys
    rows: dict[str, Row] = field(default_factory=dict)


@dataclass(frozen=True)
class Cell:
    row: str
    column: str  # empty in a sweep without columns
    recipe: Recipe
    stage: str
    baseline: str
    paper: list[float]

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.row, self.column, f"seed {self.recipe.seed}")))


@dataclass(frozen=True)
class Sweep:
    output: Path
    cells: list[Cell]
    shadowed: list[str]  # overrides that some row or column sets for itself


def load_sweep(name: str | Path, overrides: Sequence[str] = ()) -> Sweep:
    """Every cell's recipe, checked. An override is for the sweep if it has that key, else for the recipe."""
    path, own_keys = locate(name), {spec.name for spec in fields(SweepFile)}
    given = parse_overrides(overrides)
    for_recipe = {key: value for key, value in given.items() if key not in own_keys}
    for_sweep = {key: value for key, value in given.items() if key in own_keys}
    file = _read(path, for_sweep)
    if "seed" in for_recipe:
        raise UserError("A sweep has several seeds. Write seeds=[0,1].")
    base = overridden(
        overridden(read_with_bases(locate(file.recipe, path.parent)), nested(file.set)), for_recipe
    )
    base["plugins"] = as_list(base.get("plugins")) + as_list(file.plugins)
    output = Path(file.output or f"runs/{path.stem}").expanduser()
    changed = dotted(merge(nested(for_sweep.get("set", {})), for_recipe))
    cells, shadowed = [], set()
    for row_name, row in file.rows.items():
        seeds = file.seeds if row.seeds is None or "seeds" in for_sweep else row.seeds
        baseline = row.baseline or file.baseline or next(iter(file.rows))
        if baseline not in file.rows:
            raise UserError(f"The baseline {baseline!r} is not one of the rows.")
        if not all(0 <= seed < 2**32 for seed in seeds):
            raise UserError(f"Seeds run from 0 to {2**32 - 1}, and row {row_name} has {seeds}.")
        for column, column_settings in (file.columns or {"": {}}).items():
            if column and row.columns is not None and column not in row.columns:
                continue
            own = merge(nested(column_settings), nested(row.set))
            shadowed |= changed.keys() & dotted(own).keys()
            folder = output / _slug(row_name) / _slug(column)
            recipe = _cell_recipe(base, own | {"output": str(folder)}, row_name)
            stage = row.stage or file.stage or list(recipe.stages)[-1]
            if stage not in recipe.stages:
                raise UserError(f"rows.{row_name} has no stage {stage!r} to show.")
            as_published = "recipe" not in for_sweep and not _changes_protocol(recipe, changed)
            paper = row.paper.get(column or "all", []) if as_published else []
            for seed in dict.fromkeys(seeds):
                seeded = replace(recipe, seed=seed, output=str(folder / f"seed{seed}"))
                cells.append(Cell(row_name, column, seeded, stage, baseline, paper))
    if len({cell.recipe.output for cell in cells}) < len(cells):
        raise UserError("Two rows or columns differ only in punctuation or case. Rename one.")
    if not cells:
        raise UserError(f"{path} leaves nothing to run. It needs rows and seeds.")
    return Sweep(output, cells, sorted(shadowed))


def _read(path: Path, overrides: Tree) -> SweepFile:
    tree = merge(read_with_bases(path), overrides)
    if "recipe" not in tree or not isinstance(tree.get("rows"), dict):
        raise UserError(f"{path} is not a sweep: it needs `recipe` and `rows`. See docs/recipes.md.")
    known_columns = tree.get("columns") or {}
    for section in ("rows", "columns"):
        if isinstance(tree.get(section), dict):  # null removes one, as it does a stage
            tree[section] = {str(name): value for name, value in tree[section].items() if value is not None}
    check_keys(tree, SweepFile(), "")
    for name, row in tree["rows"].items():
        check_keys(row, Row(), f"rows.{name}.")
    file = structured(SweepFile, tree)
    for name, row in file.rows.items():
        if unknown := set(row.columns or ()) - set(map(str, known_columns)):
            raise UserError(f"rows.{name}.columns names {unknown.pop()!r}, which is not one of the columns.")
    return file


def _cell_recipe(base: Tree, changes: Tree, row: str) -> Recipe:
    try:
        return build_recipe(overridden(base, changes))
    except UserError as error:
        raise UserError(f"Row {row}: {error}") from None


def _changes_protocol(recipe: Recipe, changed: Tree) -> bool:
    operational = {key for key, spec, _ in settings(recipe) if spec.metadata.get("operational")}
    return not changed.keys() <= operational


def _slug(name: str) -> str:
    slug = re.sub(r"\W+", "-", name.casefold()).strip("-")
    if len(slug.encode()) > LONGEST_NAME:
        raise UserError(
            f"{name[:20]}…: a row's or column's name is its folder. Keep it to {LONGEST_NAME} bytes."
        )
    return slug
