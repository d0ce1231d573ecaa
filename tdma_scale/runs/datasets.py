"""The dataset that a recipe names, and the split that it is scored on."""

from pathlib import Path

from tdma_scale.errors import UserError
from tdma_scale.recipe.schema import Data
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
