"""The folders that hold images, as a tree."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tdma_scale.shards.sources.folders.names import is_holder, is_part, sure_splits


@dataclass(eq=False)
class Folder:
    name: str = ""
    path: str = ""  # from the source, with a closing slash
    files: list[str] = field(default_factory=list)  # the images directly inside, as paths from the source
    folders: "dict[str, Folder]" = field(default_factory=dict)
    count: int = 0  # images at any depth

    @classmethod
    def of(cls, paths: Iterable[str]) -> "Folder":
        by_folder = defaultdict(list)
        for path in paths:
            by_folder[path.rpartition("/")[0]].append(path)
        top = cls()
        for path, files in by_folder.items():
            folder = top
            top.count += len(files)
            for name in filter(None, path.split("/")):
                if name not in folder.folders:
                    folder.folders[name] = cls(name, f"{folder.path}{name}/")
                folder = folder.folders[name]
                folder.count += len(files)
            folder.files = files
        return top

    @property
    def is_nested(self) -> bool:
        """Whether most of its images are in folders."""
        return 2 * len(self.files) < self.count

    @property
    def only_folder(self) -> "Folder | None":
        return next(iter(self.folders.values())) if len(self.folders) == 1 and self.is_nested else None

    @property
    def holds_parts(self) -> bool:
        """Whether it looks like one class, whose folders are its patients, days or views."""
        return not is_part(self.name) and all(map(is_part, self.folders))

    def wraps(self, inner: "Folder") -> bool:
        """Whether the name of a folder inside adds nothing to this one's."""
        return inner.name == self.name or is_holder(inner.name) or bool(sure_splits([inner.name]))

    def walk(self, names: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], list[str]]]:
        """The images of each folder, with the telling names on the way to it."""
        if self.files:
            yield names, self.files
        for name, folder in self.folders.items():
            idle = names and self.only_folder and (is_holder(name) or name == names[-1])
            yield from folder.walk(names if idle else (*names, name))
