"""From a recipe's name and overrides to a checked `Recipe`."""

import difflib
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import Field, asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tdma_scale.errors import UserError
from tdma_scale.plugins.files import load_plugins
from tdma_scale.recipe.files import locate, read_with_bases
from tdma_scale.recipe.methods import StageMethods
from tdma_scale.recipe.schema import NO_ENCODER, Images, Recipe, Stage
from tdma_scale.recipe.trees import Tree, dotted, merge, nested, overridden, parse_overrides
from tdma_scale.shards.read.location import check_location, redact

LONGEST_NAME = 200  # a file name has 255 bytes, and a checkpoint's adds to its stage's
TRACKERS = ("tensorboard", "wandb", "mlflow")
T = TypeVar("T")


def load_recipe(name: str | Path, overrides: Sequence[str] | Mapping[str, Any] = ()) -> Recipe:
    """`overrides` are `key=value` texts, or a mapping with dotted keys."""
    path = locate(name)
    changes = nested(overrides) if isinstance(overrides, Mapping) else parse_overrides(overrides)
    return build_recipe({"output": f"runs/{path.stem}"} | overridden(read_with_bases(path), changes))


def build_recipe(tree: Tree) -> Recipe:
    """A recipe that the user gave, ready to run: its plug-ins are loaded and its methods checked."""
    recipe = parse_recipe(tree)
    check_location(recipe.data.root)
    load_plugins(recipe.plugin_files)
    first_removed = next(iter(tree["stages"].values())) is None
    for name in recipe.stages:
        if StageMethods(recipe, name).freezes_random_backbone and first_removed:
            raise UserError(
                f"With the first stage removed, stages.{name} would freeze an untrained backbone. "
                f"Set stages.{name}.start to a model folder."
            )
    return recipe


def parse_recipe(tree: Tree) -> Recipe:
    """Check keys and values, fill in defaults, and name each stage's start. It runs no plug-in."""
    if isinstance(tree.get("stages"), dict):
        kept = {str(name): stage for name, stage in tree["stages"].items() if stage is not None}
        tree = tree | {"stages": kept}
    check_keys(tree, Recipe(), "")
    recipe = structured(Recipe, tree)
    for key, spec, value in settings(recipe):
        _check_bounds(key, spec, value)
    _check_run(recipe)
    earlier: list[str] = []
    for name, stage in recipe.stages.items():
        if not tree["stages"][name]:
            raise UserError(f"stages.{name} is empty. Say what it trains, as in `train: all`.")
        stage.start = stage.start or (earlier[-1] if earlier else "none")
        _check_stage(name, stage, earlier, recipe)
        stage_images(recipe, name)
        earlier.append(name)
    if recipe.text.encoder == "auto":
        recipe.text.encoder = _own_text_tower(recipe)
    return recipe


def _own_text_tower(recipe: Recipe) -> str:
    """The encoder that shares the space of a pretrained open_clip backbone, or of a joined one's first."""
    name, members = recipe.model.backbone, recipe.model.options.get("members")
    if name == "joined" and isinstance(members, list) and members and isinstance(members[0], dict):
        name = str(members[0].get("backbone"))
    if not recipe.model.pretrained or next(iter(recipe.stages.values())).start != "none":
        return NO_ENCODER
    model = name.removeprefix("open_clip:")
    if Path(model.removeprefix("local-dir:"), "open_clip_config.json").expanduser().is_file():
        return model
    return re.sub(r"^([\w-]+)/(\w+)$", r"\1:\2", model) if model != name else NO_ENCODER


def stage_images(recipe: Recipe, name: str) -> Images:
    prefix, changes = f"stages.{name}.images.", recipe.stages[name].images
    check_keys(changes, Images(), prefix)
    images = structured(Images, asdict(recipe.data.images) | changes, prefix)
    for key, spec, value in settings(images, prefix):
        _check_bounds(key, spec, value)
    return images


def structured[T](kind: type[T], tree: Tree, prefix: str = "") -> T:
    for key, value in dotted(tree).items():
        if "???" in (value if isinstance(value, list) else [value]):  # OmegaConf would take the default
            raise UserError(f"{prefix}{key} is ???, which stands for a value still to be given. Give it one.")
    try:
        return cast(T, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(kind), tree)))
    except OmegaConfBaseException as error:
        raise UserError(f"{prefix}{error.full_key}: {redact(str(error).splitlines()[0])}") from None


def shareable(recipe: Recipe) -> Tree:
    """The recipe as it may be saved or shown: without credentials."""
    return merge(asdict(recipe), {"data": {"root": redact(recipe.data.root)}})


def settings(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """Each dotted key of a recipe or of one of its sections, with its definition and value."""
    for spec in fields(section):
        value = getattr(section, spec.name)
        if is_dataclass(value):
            yield from settings(value, f"{prefix}{spec.name}.")
        elif spec.name == "stages":
            for name, stage in value.items():
                yield from settings(stage, f"stages.{name}.")
        else:
            yield prefix + spec.name, spec, value


def check_keys(tree: Any, defaults: Any, prefix: str) -> None:
    known = [spec.name for spec in fields(defaults)]
    if not isinstance(tree, dict):
        raise UserError(f"{prefix[:-1]} must hold keys, such as {prefix}{known[0]}.")
    for key, value in tree.items():
        if key not in known:
            raise UserError(f"Unknown key {prefix}{key}. The nearest is {_nearest(str(key), known, prefix)}.")
        default = getattr(defaults, key)
        if is_dataclass(default):
            check_keys(value, default, f"{prefix}{key}.")
        elif isinstance(default, dict) and not isinstance(value, dict):
            raise UserError(f"{prefix}{key} must hold `name: value` entries.")
        elif isinstance(default, list) and not isinstance(value, list):
            raise UserError(f"{prefix}{key} is a list. Give all of it, as in {prefix}{key}=[a,b].")
        elif key == "stages":
            for name, stage in value.items():
                check_keys(stage, Stage(), f"stages.{name}.")


def _nearest(key: str, siblings: list[str], prefix: str) -> str:
    """A like-named key beside this one, else one in another section, else the least unlike sibling."""
    anywhere = {spec.name: place for place, spec, _ in settings(Recipe(stages={"<stage>": Stage()}))}
    places = anywhere | {name: prefix + name for name in siblings}
    key = {"learning_rate": "lr"}.get(key, key).lower()
    searches = ((siblings, 0.8), (list(places), 0.7), (siblings, 0.0))
    found = (name for names, cutoff in searches for name in difflib.get_close_matches(key, names, 1, cutoff))
    return places[next(found)]


def _check_bounds(key: str, spec: Field[Any], value: Any) -> None:
    if "bounds" in spec.metadata and isinstance(value, int | float):
        low, high = spec.metadata["bounds"]
        if not (math.isfinite(value) and low <= value <= high):
            allowed = f"{low} or more" if math.isinf(high) else f"between {low} and {high}"
            raise UserError(f"{key} must be {allowed}, not {value}.")


def _check_run(recipe: Recipe) -> None:
    if not recipe.data.root:
        raise UserError("data.root is not set. Add data.root=DATASET, a folder made by `tdma-scale shard`.")
    if not recipe.output:
        raise UserError("output is empty. Name the folder for this run.")
    if not recipe.stages:
        raise UserError("The recipe has no stages.")
    for name in recipe.trackers:
        if name not in TRACKERS:
            raise UserError(f"tracking: {name!r} is not one of {', '.join(TRACKERS)}.")
    for key, value in (("templates", recipe.text.templates), ("attributes", recipe.text.attributes)):
        if not all(isinstance(item, str) for item in (value if isinstance(value, list) else [value])):
            raise UserError(f"text.{key} must be a set's name or a list of texts. Put each text in quotes.")


def _check_stage(name: str, stage: Stage, earlier: list[str], recipe: Recipe) -> None:
    key = f"stages.{name}"
    if len(name.encode()) > LONGEST_NAME:
        raise UserError(
            f"stages.{name[:20]}…: a stage's name is its folder. Keep it to {LONGEST_NAME} bytes."
        )
    if not re.fullmatch(r"\w[\w-]*", name) or name in ("checkpoints", "tracking", "none"):
        raise UserError(f"{key}: a stage's name is its folder. Choose another, of letters, digits, _ and -.")
    if stage.start in recipe.stages and stage.start not in earlier:
        raise UserError(f"{key}.start names a stage that does not come before it.")
    if not all(isinstance(share, float) and 0 <= share <= 1 for share in stage.milestones):
        raise UserError(f"{key}.milestones are fractions of the stage, between 0 and 1.")
    if stage.nesterov and stage.momentum == 0:
        raise UserError(f"{key}.nesterov needs a momentum above 0.")
