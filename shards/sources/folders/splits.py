"""Tells split folders from class folders."""

import re
from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import dataclass, field
from pathlib import Path

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.folders.names import (
    ABBREVIATIONS,
    is_holder,
    is_part,
    says_unlabelled,
    split_name,
    sure_splits,
)
from tdma_scale.shards.sources.folders.tree import Folder
from tdma_scale.shards.sources.omissions import Omissions
from tdma_scale.shards.sources.samples import TEST, TRAIN, VAL, choose_split, counted, some, usual_split

# More folders with the same content are likelier subjects, sites or classes.
_MOST_SPLITS, _MOST_UNNAMED_SPLITS = 12, 3


class NoClassFolders(DatasetError):
    """Images whose labels are not in the names of their folders."""


@dataclass
class Layout:
    """Finds the folder of class folders for each split."""

    root: Path
    wanted: str | None
    level_given: bool
    omissions: Omissions
    remarks: list[str] = field(default_factory=list)
    _holders: dict[Folder, Folder] = field(default_factory=dict)
    _classes: dict[Folder, set[str]] = field(default_factory=dict)

    def splits(self, top: Folder) -> dict[str, Folder]:
        while (inner := top.only_folder) and _is_wrapper(inner):
            self._leave_loose(top)
            top = inner
        folders = list(top.folders.values())
        if inside := _splits_inside_classes(folders):
            self._leave_loose(top)
            self.remarks.append(f"Read the folders inside each class as splits: {', '.join(inside)}.")
            return choose_split(inside, self.wanted, self.root)
        self._find_classes(folders)
        if self._are_splits(folders):
            self._leave_loose(top)
            return self._split_folders(folders)
        if top.path:
            self.remarks.append(f"Read the classes from inside {top.path}.")
        return {self.wanted or TRAIN: top}

    def _find_classes(self, folders: list[Folder]) -> None:
        """Where each folder's class folders would be, if it were a split."""
        largest = max(folders, key=lambda folder: folder.count, default=Folder())
        usual = _class_holder(largest, set()).folders.keys()
        for folder in folders:
            holder = self._holders[folder] = _class_holder(folder, usual if len(usual) > 1 else set())
            self._classes[folder] = set(holder.folders) if holder.is_nested else set()

    def _alike(self, one: Folder, other: Folder) -> bool:
        """Whether two folders hold the same class folders, though one may lack some."""
        ours, theirs = self._classes[one], self._classes[other]
        return 2 * len(ours & theirs) > min(len(ours), len(theirs))

    def _are_splits(self, folders: list[Folder]) -> bool:
        sure = sure_splits(folder.name for folder in folders)
        several = len(set(sure.values())) > 1
        nested = [folder for folder in folders if self._classes[folder]]
        named = [folder for folder in nested if split_name(folder.name)]
        anchor = next((folder for folder in named if folder.name in sure), None)
        others = [f for f in folders if f.name not in sure and not says_unlabelled(f.name)]
        if len(nested) > _MOST_SPLITS and not (anchor and self.wanted):
            return False
        if anchor and (several or not others):
            return True
        if sure and not anchor and not self.level_given:
            if len(others) == 1 and others[0] in named:  # my_training_photos/ beside test/
                return True
            if not others or (several and len(sure) >= len(others)):
                raise NoClassFolders(
                    f"{some(sure)} in {self.root}: these are splits without labels, as they hold no class "
                    "folders. If they are classes themselves, pass --class-level 1."
                )
        elif len(nested) > 1 and all(folder.holds_parts for folder in nested):
            return False
        if any(self._alike(one, other) for one in named for other in nested if other is not one):
            return bool(anchor) or 2 * len(named) >= len(folders)
        if self.level_given:
            return False
        if anchor:
            if self.wanted is None and not all(self.omissions.drop(folder.name) for folder in others):
                raise self._stranger(anchor, others[0], " If both are classes, pass --class-level 1.")
            return True
        return (
            1 < len(folders) <= _MOST_UNNAMED_SPLITS
            and all(self._alike(folders[0], folder) and len(self._classes[folder]) > 1 for folder in folders)
            and not all(map(str.isdecimal, self._classes[folders[0]]))
        )

    def _split_folders(self, folders: list[Folder]) -> dict[str, Folder]:
        sure = sure_splits(folder.name for folder in folders)
        # A class may be called train too, and dropping it must not drop the split.
        folders = [
            f for f in folders if f.name in sure or not self.omissions.drop(f.name, f.count)
        ] or folders
        names = _split_names(folders, self._classes)
        fullest = max(
            folders, key=lambda f: (bool(self._classes[f]), names[f] == TRAIN, len(self._classes[f]))
        )
        spread = Counter(name for folder in folders for name in self._classes[folder])
        chosen = {name: folder for folder, name in names.items()}
        if self.wanted is not None:
            chosen = choose_split(chosen | {f.name: f for f in folders}, self.wanted, self.root)
        splits = {}
        for name, folder in chosen.items():
            classes = self._classes[folder]
            foreign = folder is not fullest and all(spread[one] == 1 for one in classes)
            if not classes or (foreign and (len(classes) == 1 or all(map(is_part, classes)))):
                if self.wanted or name == TRAIN or folder is fullest:
                    raise NoClassFolders(f"{self.root / folder.path} has no class folders inside.")
                if classes and all(map(is_part, self._classes[fullest])):
                    raise NoClassFolders(f"The folders in {self.root / fullest.path} are not classes.")
                self.remarks.append(
                    f"Left out {folder.path}, which has no labels: its {counted(folder.count, 'image')} "
                    "lie in no class's folder."
                )
            elif foreign and folder.name not in sure and not self.wanted:
                raise self._stranger(fullest, folder)
            else:
                splits[name] = self._unwrapped(folder)
                if splits[name].path != f"{name}/":
                    self.remarks.append(f"Read {splits[name].path} as the split {name!r}.")
        if TRAIN not in splits and len(splits) > 1 and not splits.keys() <= {VAL, TEST}:
            self.remarks.append(
                f"{some(splits)} hold the same class folders, so they are splits, but none is called train. "
                f"Add the one to train on: shard {self.root / fullest.path} DATASET --split train. "
                "If they are classes, shard into another folder with --class-level 1."
            )
        return splits

    def _unwrapped(self, split: Folder) -> Folder:
        inner = self._holders[split]
        while split is not inner:
            self._leave_loose(split)
            (split,) = split.folders.values()
        return inner

    def _leave_loose(self, folder: Folder) -> None:
        if folder.files:
            self.remarks.append(
                f"Left out {counted(len(folder.files), 'image')} above the classes: {some(folder.files)}."
            )

    def _stranger(self, split: Folder, other: Folder, or_else: str = "") -> DatasetError:
        return DatasetError(
            f"{self.root} holds the split {split.path} and also {other.path}, which has none of its classes. "
            f"Leave that out with --exclude {'/' + other.path!r}, "
            f"or shard one split at a time with --split.{or_else}"
        )


def _is_wrapper(folder: Folder) -> bool:
    """Whether the only folder in a source, as an archive unpacks, is neither a split nor a class."""
    if sure_splits([folder.name]):
        return len(set(sure_splits(folder.folders).values())) > 1
    return folder.is_nested and not folder.holds_parts


def _class_holder(split: Folder, classes: Set[str]) -> Folder:
    """Where a split's class folders are, as in seg_train/seg_train/. One of the `classes` is no wrapper."""
    while inner := split.only_folder:
        is_class = inner.name in classes and classes.isdisjoint(inner.folders)
        if is_class or not (split.wraps(inner) or (inner.is_nested and not inner.holds_parts)):
            break
        split = inner
    return split


def _split_names(folders: list[Folder], classes: dict[Folder, set[str]]) -> dict[Folder, str]:
    """`train`, `val` or `test` where a folder alone means that, and otherwise its own name."""
    meant = {folder: found.split for folder in folders if (found := split_name(folder.name))}
    meant |= {folder: split for folder in folders if (split := ABBREVIATIONS.get(folder.name.lower()))}
    unnamed = [folder for folder in folders if folder not in meant and classes[folder]]
    kinds = set(meant.values())
    if len(unnamed) == 1 and kinds and TRAIN not in kinds and (TEST in kinds or is_holder(unnamed[0].name)):
        meant[unnamed[0]] = TRAIN
    names = {folder: re.sub(r"\W+", "_", folder.name)[:64] for folder in folders}
    for split in set(meant.values()):
        claims = {
            f: (bool(classes[f]), f.name == split, bool(usual_split(f.name)))
            for f in meant
            if meant[f] == split
        }
        first, *others = sorted(claims, key=claims.__getitem__, reverse=True)
        if not others or claims[first] > claims[others[0]]:
            names[first] = split
    for name, count in Counter(name.casefold() for name in names.values()).items():
        if count > 1:
            raise DatasetError(
                f"Two of the folders {some(f.path for f in folders)} name the split {name!r}. Rename one."
            )
    return names


def _splits_inside_classes(classes: list[Folder]) -> dict[str, Folder]:
    """For `cat/train`, `cat/test`, `dog/train`: each split as if it had a folder of its own."""
    sure = sure_splits({name for folder in classes for name in folder.folders})
    divided = {folder for folder in classes if folder.is_nested and folder.folders.keys() <= sure.keys()}
    if 2 * len(divided) <= len(classes) or all(len({*map(sure.get, f.folders)}) < 2 for f in divided):
        return {}
    splits: dict[str, Folder] = defaultdict(Folder)
    for folder in classes:
        if (
            folder.files
            or folder not in divided
            or len({*map(sure.get, folder.folders)}) < len(folder.folders)
        ):
            raise DatasetError(
                f"The classes are divided into {some(sorted(sure))}, but not all of {folder.path} is. "
                "Sort its images into one folder for each split, or leave them out with --exclude."
            )
        for name, inner in folder.folders.items():
            splits[sure[name]].folders[folder.name] = inner
            splits[sure[name]].count += inner.count
    return dict(splits)
