"""Class folders, with or without split folders above them."""

import os
from collections import defaultdict
from pathlib import Path

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.samples import TRAIN, Sample, Source, choose_split, usual_split, within_limit
from tdma_scale.shards.walking import walk_images


def read_folders(root: Path, split: str | None) -> Source:
    prefix = f"{root}{os.sep}".replace(os.sep * 2, os.sep)
    by_folder: dict[str, list[str]] = defaultdict(list)
    for path in within_limit(walk_images(prefix), root):
        origin = path.removeprefix(prefix)
        by_folder[origin.partition(os.sep)[0] if os.sep in origin else ""].append(origin)
    if not by_folder:
        raise DatasetError(f"{root} holds no images. It should have one folder of images for each class.")

    source = Source({})
    splits, depth = _split_folders(root, by_folder, split), 1
    if not splits:
        splits, depth = {split or TRAIN: [origin for inside in by_folder.values() for origin in inside]}, 0
    for name, origins in splits.items():
        samples, loose = [], []
        for origin in origins:
            if folders := origin.split(os.sep)[depth:-1]:  # noqa: PTH206
                samples.append(Sample.of_file(origin, folders[0], prefix + origin))
            else:
                loose.append(origin)
        if not samples:
            raise DatasetError(
                f"{root / loose[0]} and the images beside it are in no class folder. Sort them into one "
                "folder for each class, give their labels with --list, or name another split with --split."
            )
        source.splits[name] = samples
        source.unusable[name] = dict.fromkeys(loose, "in no class folder")
    return source


def _split_folders(root: Path, by_folder: dict[str, list[str]], wanted: str | None) -> dict[str, list[str]]:
    """The images of each split folder; nothing if the folders are classes."""
    named = {folder: name for folder in by_folder if (name := usual_split(folder))}
    # CIFAR-100 has a class called "train". A split differs from it in holding folders, not images.
    if not any(_mostly_nested(by_folder[folder]) for folder in named):
        return {}
    if len(set(named.values())) < len(named):
        raise DatasetError(
            f"Two of the folders {', '.join(named)} in {root} name the same split. Rename one."
        )
    splits = {named.get(folder, folder): origins for folder, origins in by_folder.items() if folder}
    others = [folder for folder in by_folder if folder and folder not in named]
    if others and wanted is None:
        raise DatasetError(
            f"{root} holds the split folder {next(iter(named))!r} and also {others[0]!r}, which is not "
            "train, val or test. Move that away, or shard one split at a time with --split."
        )
    return choose_split(splits, wanted, root)


def _mostly_nested(origins: list[str]) -> bool:
    return 2 * sum(origin.count(os.sep) > 1 for origin in origins) > len(origins)
