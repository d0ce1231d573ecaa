"""Finding recipe files, and reading them with their bases and overrides into plain dictionaries."""

import difflib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tdma_scale.errors import UserError

BUNDLED = Path(__file__).parents[1].joinpath("recipes").resolve()
Tree = dict[str, Any]


def bundled_files() -> list[str]:
    paths = (path for path in BUNDLED.rglob("*") if path.suffix in (".yaml", ".sbatch"))
    return sorted(path.relative_to(BUNDLED).as_posix() for path in paths)


def locate(name: str | Path, beside: Path = Path()) -> Path:
    """A path, else a bundled file; `recipes/` and `.yaml` may be left out of a bundled file's name."""
    path = beside / Path(name).expanduser()
    if path.is_file():
        return path
    short = Path(name).as_posix().removeprefix("recipes/")
    bundled = bundled_files()
    for candidate in (short, f"{short}.yaml", f"sweeps/{short}", f"sweeps/{short}.yaml"):
        if candidate in bundled:
            return BUNDLED / candidate
    nearest = difflib.get_close_matches(short, bundled, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else "`tdma-scale recipes` lists the bundled ones."
    raise UserError(f"{name} is neither a file nor a bundled recipe. {hint}")


def read_yaml(path: Path) -> Tree:
    try:
        with path.open("rb") as stream:
            tree = OmegaConf.to_container(OmegaConf.load(stream))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: this is not valid YAML: {error.problem}.") from None
    except yaml.YAMLError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OmegaConfBaseException as error:
        raise UserError(f"{path}: {error.full_key} has a value that cannot be read.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return {str(key): value for key, value in tree.items()}


def read_with_bases(path: Path, children: tuple[Path, ...] = ()) -> Tree:
    if path.resolve() in children:
        raise UserError(f"{path} is its own base. Rename it, or name the bundled one as recipes/{path.name}.")
    tree = read_yaml(path)
    base = tree.pop("base", None)
    if base is None:
        return tree
    return merge_recipes(read_with_bases(locate(str(base), path.parent), (*children, path.resolve())), tree)


def parse_overrides(overrides: Sequence[str]) -> Tree:
    tree: Tree = {}
    for override in overrides:
        key, equals, _ = override.partition("=")
        if not equals or not key or key.startswith("-"):
            raise UserError(f"Overrides are written key=value, as in seed=1. Got {key!r}.")
        try:
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([override]))
        except (yaml.YAMLError, OmegaConfBaseException):
            raise UserError(f"The value of {key} is not valid YAML. Put text in quotes.") from None
        tree = merge(tree, parsed)
    return tree


def merge_recipes(base: Tree, changes: Tree) -> Tree:
    """As `merge`, but one backbone's options are not handed on to another."""
    old, new = base.get("model"), changes.get("model")
    if (
        isinstance(old, dict)
        and isinstance(new, dict)
        and new.get("backbone") not in (None, old.get("backbone"))
    ):
        base = base | {"model": old | {"options": {}}}
    return merge(base, changes)


def merge(base: Tree, changes: Tree) -> Tree:
    """Mappings merge key by key; anything else, `null` too, replaces what was there."""
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged
