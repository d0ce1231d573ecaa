"""Finding recipe files, and reading them with their bases into plain dictionaries."""

import difflib
from pathlib import Path

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tdma_scale.errors import UserError
from tdma_scale.recipe.schema import as_list
from tdma_scale.recipe.trees import Tree, overridden

BUNDLED = Path(__file__).parents[1].joinpath("recipes").resolve()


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
    _refuse_blank_stages(path)
    for section in (tree, tree.get("set")):  # a sweep's `set` holds recipe keys too
        if isinstance(section, dict) and "plugins" in section:
            section["plugins"] = [_beside(path, file) for file in as_list(section["plugins"])]
    return {str(key): value for key, value in tree.items()}


def _beside(recipe: Path, file: str) -> str:
    """A plug-in is looked for beside the file that names it, and then in the working folder."""
    beside = recipe.parent / file
    return str(beside) if beside.is_file() else file


def _refuse_blank_stages(path: Path) -> None:
    """`crt:` with nothing after it reads as `crt: null`, and would drop the stage without a word."""
    tree = yaml.load(path.read_bytes(), yaml.BaseLoader)  # which keeps every value as it is written
    stages = tree.get("stages") if isinstance(tree, dict) else None
    for name, stage in stages.items() if isinstance(stages, dict) else ():
        if stage == "":
            raise UserError(
                f"{path}: stages.{name} is empty. Give it keys, or write `{name}: null` to remove it."
            )


def read_with_bases(path: Path, children: tuple[Path, ...] = ()) -> Tree:
    if path.resolve() in children:
        raise UserError(f"{path} is its own base. Rename it, or name the bundled one as recipes/{path.name}.")
    tree = read_yaml(path)
    base = tree.pop("base", None)
    if base is None:
        return tree
    return overridden(read_with_bases(locate(str(base), path.parent), (*children, path.resolve())), tree)
