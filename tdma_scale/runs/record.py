"""The one record of what a stage is made from. Work is reused only where two records agree.

A record maps a recipe's key to its value, and the words that name any other input to a digest of its
content. It covers the stages before this one too. An input that can no longer be found is left out.
"""

import hashlib
import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from tdma_scale import register
from tdma_scale.model.stored import CONFIG_NAME, TRAINING_STATE, WEIGHTS_NAME, read_config
from tdma_scale.plugins.registry import Method
from tdma_scale.recipe.loading import settings
from tdma_scale.recipe.methods import StageMethods, is_probe
from tdma_scale.recipe.schema import Recipe, Stage
from tdma_scale.shards.format.manifest import Manifest

Record = dict[str, Any]


def stage_record(recipe: Recipe, name: str, dataset: Record) -> Record:
    """`dataset` is from `dataset_record`. The recipe's plug-ins must be loaded."""
    record = settings_record(recipe, name) | dataset
    for stage in lineage(recipe, name):
        methods = StageMethods(recipe, stage)
        plugins = methods.plugins() + _starts_backbone(recipe, stage)
        record |= {f"the source of the plug-in {one.name}": one.source for one in plugins}
        record |= plugins_record(stage, [one.name for one in methods.plugins()])
        if methods.reads_text:
            record |= _local_model("the text encoder", recipe.text.encoder)
        if methods.stage.start == "none":
            record |= _local_model("the backbone", recipe.model.backbone)
        record |= start_record(recipe, stage)
    return record


def plugins_record(stage: str, names: list[str]) -> Record:
    """A plug-in may take the name of a built-in method, so the settings alone do not say which ran."""
    return {f"the choice of plug-ins in stage {stage}": names}


def settings_record(recipe: Recipe, name: str) -> Record:
    names = lineage(recipe, name)
    stages = [recipe.stages[stage] for stage in names]
    uses_text = any(stage.augment != "none" or stage.text_anchor for stage in stages)
    uses_text |= any(is_probe(register.stage.methods.get(stage.train)) for stage in stages)
    record = {}
    for key, spec, value in settings(recipe):
        section, *inner = key.split(".")
        matters = inner[0] in names if section == "stages" else section != "text" or uses_text
        if matters and not spec.metadata.get("operational"):
            record[key] = json.loads(json.dumps(value))  # as a stored record gives it back
    return record


def dataset_record(manifest: Manifest, eval_split: str | None) -> Record:
    def split_digest(name: str | None) -> str:
        split = manifest.split(name) if name else None
        return _digest(split and (split.class_counts, [shard.sha256 for shard in split.shards]))

    return {
        "the dataset's list of classes": _digest([(name.id, name.text) for name in manifest.classes]),
        "the dataset's train split": split_digest("train"),
        "the dataset's evaluation split": split_digest(eval_split),
        "the dataset's window": _digest(manifest.window and list(manifest.window)),
    }


def start_record(recipe: Recipe, name: str) -> Record:
    folder = start_folder(recipe, name)
    if folder is None or not (folder / WEIGHTS_NAME).is_file():
        return {}
    rest = [file_digest(folder / file) for file in (CONFIG_NAME, TRAINING_STATE)]
    return {
        f"the model at stages.{name}.start": file_digest(folder / WEIGHTS_NAME),
        f"the config or training state at stages.{name}.start": _digest(rest),
    }


def differences(stored: Record, current: Record) -> list[str]:
    """One line for each input that has changed. A key that was added to recipes since had its default."""
    stages = {key.split(".")[1]: Stage() for key in current if key.startswith("stages.") and key in stored}
    defaults = {
        key: value for key, _, value in settings(Recipe(stages=stages)) if not key.startswith("text.")
    }
    before = defaults | stored
    lines = [
        f"{key} is not the same" if " " in key else f"{key}: was {before[key]!r}, is now {value!r}"
        for key, value in current.items()
        if before.get(key, value) != value
    ]
    if not lines and _stage_names(stored) != _stage_names(current):
        return [f"it was made as stage {_stage_names(stored)[-1]}"]
    return lines


def lineage(recipe: Recipe, name: str) -> list[str]:
    """The stages that lead to this one, first to last, and itself."""
    start = recipe.stages[name].start
    return [*lineage(recipe, start), name] if start in recipe.stages else [name]


def start_folder(recipe: Recipe, name: str) -> Path | None:
    """The model that a stage starts from: an earlier stage's, or another run's."""
    start = str(recipe.stages[name].start)
    if start == "none":
        return None
    return recipe.output_folder / start if start in recipe.stages else Path(start).expanduser()


def file_digest(path: Path) -> str | None:
    if not path.is_file():
        return None
    status = path.stat()
    return _read_digest(path.absolute(), status.st_ino, status.st_size, status.st_ctime_ns)


@lru_cache(4096)
def _read_digest(path: Path, *_version: int) -> str:
    """A sweep asks about the same weights for every cell."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _starts_backbone(recipe: Recipe, name: str) -> list[Method]:
    """The plug-in, if any, that is the backbone of another run's model."""
    folder = start_folder(recipe, name)
    if folder is None or recipe.stages[name].start in recipe.stages or not (folder / CONFIG_NAME).is_file():
        return []
    stored = read_config(folder).architecture
    method = register.backbone.methods.get(stored["name"]) if stored["library"] == "plugin" else None
    return [method] if method else []


def _local_model(what: str, name: str) -> Record:
    """A model on this machine counts by its files. One on a hub counts by its name, which is a setting."""
    for path in _possible_paths(name.strip()):
        if path.exists():
            files = sorted(path.glob("[!.]*")) if path.is_dir() else [path]
            return {what: _digest([(file.name, file_digest(file)) for file in files if file.is_file()])}
    return {}


def _possible_paths(name: str) -> Iterator[Path]:
    """`FOLDER`, `local-dir:FOLDER` and `open_clip:ARCHITECTURE:FILE` all end in their path."""
    parts = name.split(":")
    for start in range(len(parts)):
        path = Path(tail := ":".join(parts[start:])).expanduser()
        # A folder that happens to be named `resnet50` or `clip` is no model.
        if tail and (path.is_file() or any(path.glob("*config.json"))):
            yield path


def _stage_names(record: Record) -> list[str]:
    return [key.split(".")[1] for key in record if key.startswith("stages.") and key.endswith(".train")]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
