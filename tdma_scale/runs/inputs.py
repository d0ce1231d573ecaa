"""A run's inputs: its dataset, the split it is scored on, and checksums that tell when they have changed."""

import hashlib
from pathlib import Path

from tdma_scale.engine.stages.start import check_outside_start, outside_start
from tdma_scale.errors import UserError
from tdma_scale.model.folder import WEIGHTS_NAME
from tdma_scale.recipe.schema import Data, Recipe
from tdma_scale.runs.files import RunFiles
from tdma_scale.shards.dataset import Dataset, open_dataset
from tdma_scale.shards.format.manifest import Manifest
from tdma_scale.shards.sizes import parse_size

USUAL_IMBALANCE = 100


def download_if_missing(data: Data) -> None:
    root = Path(data.root).expanduser()
    # A folder with anything in it is the user's, even if it is no dataset.
    if data.download != "none" and "://" not in data.root and not any(root.glob("[!.]*")):
        from tdma_scale.shards.write.download import download_cifar

        download_cifar(data.download, root, data.imbalance_factor or USUAL_IMBALANCE)


def recipe_dataset(data: Data) -> Dataset:
    size = None if data.cache_size is None else parse_size(data.cache_size, "data.cache_size")
    return open_dataset(data.root, cache_dir=data.cache_dir, cache_size=size)


def check_imbalance(data: Data, manifest: Manifest) -> None:
    """A dataset that exists is never thinned again, so it has to be what the recipe says it is."""
    counts = [count for count in manifest.split("train").class_counts if count]
    if data.imbalance_factor and abs(max(counts) / data.imbalance_factor - min(counts)) >= 1:
        raise UserError(
            f"data.imbalance_factor is {data.imbalance_factor:g}, but the dataset at data.root has "
            f"{max(counts) / min(counts):.4g}. Name another data.root, or set data.imbalance_factor=null."
        )


def choose_eval_split(data: Data, manifest: Manifest) -> str | None:
    if data.eval_split == "auto":
        return next((name for name in ("test", "val") if name in manifest.splits), None)
    if data.eval_split == "none":
        return None
    if data.eval_split not in manifest.splits:
        raise UserError(
            f"data.eval_split is {data.eval_split!r}, but the dataset has: {', '.join(manifest.splits)}. "
            "Name one of those, or `none`, or shard with --holdout."
        )
    return data.eval_split


def dataset_checksums(manifest: Manifest, eval_split: str | None) -> dict[str, str]:
    """Keyed by the words that name each input in a refusal."""

    def digest(value: object) -> str:
        return hashlib.sha256(repr(value).encode()).hexdigest()

    def split_digest(name: str | None) -> str:
        split = manifest.split(name) if name else None
        return digest(split and (split.class_counts, [shard.sha256 for shard in split.shards]))

    return {
        "the dataset's list of classes": digest([(name.id, name.text) for name in manifest.classes]),
        "the dataset's train split": split_digest("train"),
        "the dataset's evaluation split": split_digest(eval_split),
    }


def checksums(recipe: Recipe, manifest: Manifest, eval_split: str | None) -> dict[str, str]:
    found = dataset_checksums(manifest, eval_split)
    for name in recipe.stages:
        if (folder := outside_start(recipe, name)) and not RunFiles(recipe.output_folder).is_finished(name):
            check_outside_start(recipe, name, folder, manifest.classes)
            with (folder / WEIGHTS_NAME).open("rb") as weights:
                found[f"the model at stages.{name}.start"] = hashlib.file_digest(
                    weights, "sha256"
                ).hexdigest()
    return found
