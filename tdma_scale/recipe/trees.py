"""Recipes as plain dictionaries, and how one changes another."""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from tdma_scale.errors import UserError

Tree = dict[str, Any]
_OPTIONS = {"backbone": "options"} | {
    key: f"{key}_options" for key in ("train", "sampler", "optimizer", "loss", "augment")
}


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


def nested(tree: Any) -> Tree:
    """Spell out dotted keys."""
    if not isinstance(tree, Mapping):
        raise UserError(f"Settings are `key: value` entries, not {tree!r}.")
    spelt: Tree = {}
    for key, value in tree.items():
        first, *inner = str(key).split(".")
        value = _plain(value)
        for part in reversed(inner):
            value = {part: value}
        spelt = merge(spelt, {first: value})
    return spelt


def dotted(tree: Tree, prefix: str = "") -> Tree:
    flat: Tree = {}
    for key, value in tree.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def overridden(tree: Tree, changes: Tree) -> Tree:
    """As `merge_recipes`, but a misspelt stage is refused, where it would quietly become one more."""
    known, changed = tree.get("stages"), changes.get("stages")
    if isinstance(known, dict) and isinstance(changed, dict):
        live = [str(name) for name, stage in known.items() if stage is not None]
        kept = [name for name in live if changed.get(name, {}) is not None]
        for name, stage in changed.items():
            if str(name) in live or (name in known and stage is None):
                continue
            if near := next((other for other in kept if _misspells(str(name), other)), None):
                raise UserError(
                    f"The recipe has no stage {name!r}. Did you mean {near}? "
                    "A new stage needs a name that is less like it."
                )
            if not (isinstance(stage, dict) and "train" in stage):
                raise UserError(
                    f"The recipe has no stage {name!r}. It has: {', '.join(live)}. "
                    f"To add one, set stages.{name}.train too."
                )
    return merge_recipes(tree, changes)


def merge_recipes(base: Tree, changes: Tree) -> Tree:
    """As `merge`, but one backbone's or method's options are not handed on to another."""
    merged = dict(base)
    for key, options in _OPTIONS.items():
        if isinstance(changes.get(key), str) and changes[key] != base.get(key, changes[key]):
            merged.pop(options, None)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merge_recipes(merged[key], value) if both else value
    return merged


def merge(base: Tree, changes: Tree) -> Tree:
    """Mappings merge key by key; anything else, `null` too, replaces what was there."""
    merged = dict(base)
    for key, value in changes.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = merge(base[key], value) if both else value
    return merged


def _misspells(name: str, known: str) -> bool:
    """`crt2` and `crt_text` are variants of `crt`, named so on purpose. `ctr` and `CRT` are slips."""
    name, known = name.casefold(), known.casefold()
    stems = {re.sub(r"(\d+|[_-].*)$", "", one) for one in (name, known)}
    if name != known and (len(stems) == 1 or re.match(rf"{re.escape(known)}[\d_-]", name)):
        return name.replace("-", "_") == known.replace("-", "_")
    return sorted(name) == sorted(known) or difflib.SequenceMatcher(None, name, known).ratio() >= 0.8


def _plain(value: Any) -> Any:
    """What a Python caller gives, as a YAML file would hold it."""
    if isinstance(value, Mapping):
        return {key: _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner) for inner in value]
    if hasattr(value, "tolist"):  # NumPy's numbers
        return value.tolist()
    return os.fspath(value) if isinstance(value, os.PathLike) else value
