"""`--exclude` and `--drop-label`: what the user leaves out of a source."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.sources.samples import Source, class_identity, counted, some


class Omissions:
    """Says what is left out, and counts it."""

    def __init__(self, root: Path, exclude: Iterable[str] = (), drop_labels: Iterable[str] = ()) -> None:
        self._globs = {glob: glob_matcher(_from_root(glob, root)) for glob in exclude}
        self._excluded = Counter(dict.fromkeys(self._globs, 0))
        self._labels = set(map(class_identity, drop_labels))
        self._dropped: Counter[str] = Counter()

    def exclude(self, *paths: str) -> bool:
        """Whether to leave out the file that goes by these paths. If so, it is counted."""
        if not self._globs:
            return False
        globs = [glob for glob, matches in self._globs.items() if any(map(matches, paths))]
        self._excluded.update(globs)
        return bool(globs)

    def drop(self, label: str, images: int = 0) -> bool:
        """Whether to leave out this class. If so, its `images` are counted."""
        label = class_identity(label)
        if label in self._labels:
            self._dropped[label] += images
        return label in self._labels

    def apply(self, source: Source) -> None:
        """Take the dropped classes out of a source that has been read, and remark on all that is left out."""
        if self._labels:
            self._drop_classes(source)
        for glob, count in self._excluded.items():
            source.remarks.append(
                f"Left out by --exclude {glob!r}: {counted(count, 'file')}."
                if count
                else f"--exclude {glob!r} matches no file."
            )
        for label, count in self._dropped.items():
            source.remarks.append(f"Left out by --drop-label {label!r}: {counted(count, 'image')}.")
        for name in [name for name, samples in source.splits.items() if not samples]:
            del source.splits[name]
            source.unusable.pop(name, None)
            source.remarks.append(f"Nothing is left of the split {name!r}.")
        if not source.splits:
            raise DatasetError("--exclude and --drop-label leave no image. Leave out less.")

    def _drop_classes(self, source: Source) -> None:
        counts = Counter(sample.label for samples in source.splits.values() for sample in samples)
        names = {label: label for label in counts} | (source.number_names or {})
        gone = {
            label
            for label, name in names.items()
            if self.drop(name, counts[label]) or self.drop(label, counts[label])
        }
        for label in sorted(self._labels - self._dropped.keys()):
            near = difflib.get_close_matches(label, list(names.values()))
            raise DatasetError(
                f"--drop-label {label!r} names no class. "
                + (f"Did you mean {near[0]!r}?" if near else f"The classes are {some(names.values())}.")
            )
        for split, samples in source.splits.items():
            source.splits[split] = [sample for sample in samples if sample.label not in gone]


def glob_matcher(glob: str) -> Callable[[str], bool]:
    """As in .gitignore, a folder takes its content along. Only a leading / ties the glob to the top."""
    from pathspec import PathSpec

    line = unicodedata.normalize("NFC", glob if glob.startswith("/") else f"**/{glob}")
    try:
        spec = PathSpec.from_lines("gitignore", [line, f"{line}/**"] if line.endswith("/*") else [line])
    except ValueError:
        raise UserError(f"--exclude {glob!r} is not a glob, such as '*_mask.png' or 'masks'.") from None
    return lambda path: spec.match_file(unicodedata.normalize("NFC", path))


def _from_root(glob: str, root: Path) -> str:
    """A shell completes a name to `photos/masks`, where the source knows it as `masks`."""
    if not glob.strip():
        raise UserError("--exclude needs a glob, such as '*_mask.png' or 'masks'.")
    path = Path(glob)
    if len(path.parts) > 1 and path.absolute().is_relative_to(root.absolute()):
        inside = path.absolute().relative_to(root.absolute())
        if path.is_absolute() or (root.absolute() != Path.cwd() and inside.name.strip("*")):
            return f"/{inside}"
    return glob.removeprefix(".") if glob.startswith("./") else glob
