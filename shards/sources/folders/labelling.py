"""Gives each image the label that its folders mean."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.sources.folders.names import is_part, sure_splits
from tdma_scale.shards.sources.folders.splits import Layout, NoClassFolders
from tdma_scale.shards.sources.folders.tree import Folder
from tdma_scale.shards.sources.omissions import Omissions
from tdma_scale.shards.sources.samples import Sample, Source, counted, some, within_limit
from tdma_scale.shards.walking import walk_images

_LAST = 0  # the level of the folder that an image is in


def list_images(root: Path, omissions: Omissions) -> list[str]:
    """The images' paths from `root`."""
    prefix = _prefix(root)

    def refuse(path: str, why: str) -> None:
        origin = path.removeprefix(prefix)
        if not omissions.exclude(origin, f"{origin}/"):
            raise DatasetError(f"{path} cannot be read: {why}. Mend it, or pass --exclude {'/' + origin!r}.")

    found = [path.removeprefix(prefix) for path in within_limit(walk_images(prefix, refuse), root)]
    kept = [origin for origin in found if not omissions.exclude(origin)]
    if not kept:
        raise DatasetError(
            f"--exclude leaves none of the images in {root}. Leave out less."
            if found
            else f"{root} holds no images. It should have one folder of images for each class."
        )
    return kept


def read_folders(
    root: Path, origins: list[str], split: str | None, class_level: str | int | None, omissions: Omissions
) -> Source:
    levels = None if class_level is None else _parse_levels(str(class_level))
    layout = Layout(root, split, levels is not None, omissions)
    splits = layout.splits(Folder.of(origins))
    if levels is None:
        _refuse_nesting(root, list(splits.values()), omissions)
    source, prefix = Source({}, remarks=layout.remarks), _prefix(root)
    for name, folder in splits.items():
        if not folder.folders:
            raise NoClassFolders(f"{root / folder.files[0]} and the images beside it are in no class folder.")
        samples = source.splits[name] = []
        for names, files in folder.walk():
            if names:
                label = _label(names, levels or [1])
                samples += [Sample.of_file(origin, label, prefix + origin) for origin in files]
        source.unusable[name] = dict.fromkeys(folder.files, "in no class folder")
    source.remarks += _merged(_branches(splits.values()), levels or [1])
    return source


def _prefix(root: Path) -> str:
    return f"{root}{os.sep}".replace(os.sep * 2, os.sep)


def _parse_levels(text: str) -> list[int]:
    levels = [level.strip() for level in text.lower().split(",")]
    if not all(re.fullmatch(r"[1-9]\d?|last", level) for level in levels):
        raise UserError(f"--class-level is a number from 1, `last`, or several such as 1,2, not {text!r}.")
    return [_LAST if level == "last" else int(level) for level in levels]


def _label(names: tuple[str, ...], levels: list[int]) -> str:
    """An image that lies above a level has its own folder for it."""
    return "/".join(
        names[depth - 1] for depth in sorted({min(level or len(names), len(names)) for level in levels})
    )


def _branches(splits: Iterable[Folder]) -> list[tuple[str, ...]]:
    return list(dict.fromkeys(names for folder in splits for names, _ in folder.walk() if names))


def _refuse_nesting(root: Path, splits: list[Folder], omissions: Omissions) -> None:
    nested = [
        (split, folder)
        for split in splits
        for name, folder in split.folders.items()
        if _may_hold_classes(folder) and not omissions.drop(name)
    ]
    if not nested:
        return
    split, folder = nested[0]
    if len(folder.folders.keys() & split.folders.keys()) > max(1, len(folder.folders) // 2):
        raise DatasetError(
            f"{root / folder.path} holds the same class folders that lie beside it, as if unpacked twice. "
            f"Give it as the source, or leave it out with --exclude {'/' + folder.path!r}."
        )
    datasets = "If these are several datasets, give one as the source. " if sure_splits([folder.name]) else ""
    raise DatasetError(
        f"{root / folder.path} holds folders of its own ({some(folder.folders)}). "
        f"{datasets}Which level holds the classes?\n" + "\n".join(_choices(_branches(splits)))
    )


def _may_hold_classes(folder: Folder) -> bool:
    while inner := folder.only_folder:
        folder = inner
    return folder.is_nested and not all(map(is_part, folder.folders))


def _choices(branches: list[tuple[str, ...]]) -> Iterator[str]:
    depth = max(map(len, branches))
    for choice in [*map(str, range(1, depth + 1)), "1,2"]:
        labels = sorted({_label(names, _parse_levels(choice)) for names in branches})
        if choice != "1,2" or len(labels) > len({_label(names, [2]) for names in branches}):
            yield f"  --class-level {choice}: {counted(len(labels), 'class', 'classes')} ({some(labels)})"


def _merged(branches: list[tuple[str, ...]], levels: list[int]) -> list[str]:
    """A remark on classes that gather several folders."""
    gathered = defaultdict(list)
    for names in branches:
        gathered[_label(names, levels)].append("/".join(names))
    several = [label for label, paths in gathered.items() if len(paths) > 1]
    likewise = f" So it is with {len(several) - 1:,} more." if len(several) > 1 else ""
    return [
        f"The class {label!r} gathers the folders {some(gathered[label])}.{likewise}" for label in several[:1]
    ]
