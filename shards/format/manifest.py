"""`manifest.json`: a dataset's classes, splits and files."""

import json
from dataclasses import asdict, dataclass, field

from tdma_scale.errors import DatasetError

MANIFEST_NAME = "manifest.json"
FORMAT = "tdma_scale.dataset"
VERSION = 1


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

    def split(self, name: str) -> Split:
        if name not in self.splits:
            raise DatasetError(f"The dataset has no split {name!r}. It has: {', '.join(self.splits)}.")
        return self.splits[name]

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1) + "\n"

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
            return cls(classes, splits, stored.get("label_numbers", {}))
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise DatasetError(
                f"{where} is damaged or is not a tdma_scale manifest ({error!r}). Shard the images again."
            ) from error
