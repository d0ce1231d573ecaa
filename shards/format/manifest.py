"""`manifest.json`: a dataset's classes, splits and files."""

import json
import math
from collections import Counter
from dataclasses import asdict, dataclass, field

from tdma_scale.errors import DatasetError

MANIFEST_NAME = "manifest.json"
FORMAT = "tdma_scale.dataset"
VERSION = 2


@dataclass(frozen=True)
class ClassName:
    id: str  # what identifies the class: a folder name, a table's label, a WordNet id
    text: str  # what prompts call it; two classes may share one


@dataclass(frozen=True)
class StoredFile:
    path: str  # relative to the dataset's root
    bytes: int
    sha256: str


@dataclass(frozen=True)
class Split:
    class_counts: list[int]  # images per class, in the manifest's class order
    index: StoredFile
    shards: list[StoredFile]
    image_shape: list[int] | None = None  # [height, width] when every upright image has the same
    skipped: dict[str, str] = field(default_factory=dict)  # unreadable source file: why

    @property
    def samples(self) -> int:
        return sum(self.class_counts)

    def fits(self, side: int) -> bool:
        """Whether all images have one size, within `side`: then they are cropped to their subject."""
        return self.image_shape is not None and max(self.image_shape) <= side

    def crop_fraction(self, side: int, usual: float) -> float:
        """How much of an image evaluation should show at `side` pixels."""
        return 1.0 if self.fits(side) else usual


@dataclass(frozen=True)
class Manifest:
    classes: list[ClassName]
    splits: dict[str, Split]
    label_numbers: dict[str, str] = field(default_factory=dict)  # a source's own number for a class: its id
    window: tuple[float, float] | None = None  # the values of black and white in images deeper than 8 bits
    window_open: bool = False  # no deep image is in the dataset yet, so a later split may choose the window

    def split(self, name: str) -> Split:
        if name not in self.splits:
            raise DatasetError(f"The dataset has no split {name!r}. It has: {', '.join(self.splits)}.")
        return self.splits[name]

    def to_json(self) -> str:
        # A reader of version 1 would pass over the window, and is right about everything else.
        version = 1 if self.window is None else VERSION
        return json.dumps({"format": FORMAT, "version": version, **asdict(self)}, indent=1) + "\n"

    @classmethod
    def from_json(cls, data: bytes, where: str) -> "Manifest":
        """Parse a manifest. `where` names it in messages, so it must hold no credentials."""
        try:
            stored = json.loads(data)
            if stored["format"] != FORMAT:
                raise DatasetError(f"{where} is not a tdma_scale manifest.")
            if stored["version"] > VERSION:
                raise DatasetError(f"{where} has format version {stored['version']}. Upgrade tdma-scale.")
            splits = {
                name: Split(
                    **split
                    | {
                        "index": StoredFile(**split["index"]),
                        "shards": [StoredFile(**shard) for shard in split["shards"]],
                    }
                )
                for name, split in stored["splits"].items()
            }
            classes = [ClassName(**name) for name in stored["classes"]]
            window = None if stored.get("window") is None else _window(*stored["window"])
            numbers, window_open = stored.get("label_numbers", {}), stored.get("window_open", False)
            manifest = cls(classes, splits, numbers, window, window_open)
            fault = manifest._fault()
        except DatasetError:
            raise
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DatasetError(
                f"{where} is damaged or is not a tdma_scale manifest ({error!r}). Shard the images again."
            ) from error
        if fault:
            raise DatasetError(f"{where} is damaged: {fault}. Restore it, or shard the images again.")
        return manifest

    def _fault(self) -> str | None:
        """A label is a position in the list of classes, so a changed list makes labels wrong."""
        ids = Counter(name.id for name in self.classes)
        if repeated := [name for name, count in ids.items() if count > 1]:
            return f"it lists the class {repeated[0]!r} twice"
        for name, split in self.splits.items():
            if len(split.class_counts) != len(ids):
                return f"it lists {len(ids):,} classes, and counts {len(split.class_counts):,} in {name!r}"
        if lost := [name for name in self.label_numbers.values() if name not in ids]:
            return f"its list of classes lacks {lost[0]!r}"
        return None if self.splits else "it has no split"


def _window(black: float, white: float) -> tuple[float, float]:
    if not -math.inf < black < white < math.inf:
        raise ValueError("the window's black must be below its white")
    return float(black), float(white)
