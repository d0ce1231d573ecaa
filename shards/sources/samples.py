"""What every kind of source is read into: labelled images, each a run of bytes in some file."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import BinaryIO, NamedTuple

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.images import UnreadableImage
from tdma_scale.shards.walking import link_fault

MAX_IMAGES = 50_000_000  # in one source
MAX_FILE_BYTES = 1 << 30
TRAIN, VAL, TEST = "train", "val", "test"
_USUAL_SPLITS = {
    **dict.fromkeys(["train", "training"], TRAIN),
    **dict.fromkeys(["val", "valid", "validation"], VAL),
    **dict.fromkeys(["test", "testing"], TEST),
}


class Sample(NamedTuple):
    origin: str  # what messages and the index call it
    label: str
    file: str
    size: int
    offset: int = 0
    group: str = ""  # images of one subject share it, and are held out together; empty: on its own

    @classmethod
    def of_file(cls, origin: str, label: str, file: str, group: str = "") -> "Sample":
        """A whole file. If it is missing, `read` says so, and it is listed with the unreadable ones."""
        try:
            size = os.stat(file).st_size  # noqa: PTH116 (a Path for each file doubles the time to list)
        except OSError:
            size = 0
        return cls(origin, label, file, size, 0, group)

    @classmethod
    def spooled(cls, origin: str, label: str, data: bytes, spool: BinaryIO) -> "Sample":
        """An image out of a container, copied to a scratch file so that it can be read in any order."""
        offset = spool.tell()
        spool.write(data)
        return cls(origin, label, spool.name, len(data), offset)

    def read(self) -> bytes:
        if self.size > MAX_FILE_BYTES:
            raise UnreadableImage(f"larger than the limit of {MAX_FILE_BYTES >> 30} GiB")
        try:
            # Non-blocking, or a pipe that is named like an image would wait for ever.
            descriptor = os.open(self.file, os.O_RDONLY | os.O_NONBLOCK)
            try:
                return os.pread(descriptor, self.size, self.offset)
            finally:
                os.close(descriptor)
        except OSError as error:
            cause = "no such file" if isinstance(error, FileNotFoundError) else str(error.strerror).lower()
            raise UnreadableImage(link_fault(self.file) or cause) from error


@dataclass
class Source:
    splits: dict[str, list[Sample]]
    # What the source calls each label that is a number. None where labels are names, even if made of digits.
    number_names: dict[str, str] | None = None
    unusable: dict[str, dict[str, str]] = field(default_factory=dict)  # by split, origin: why
    remarks: list[str] = field(default_factory=list)  # what was left out or noticed, for the user
    thinned: bool = False  # whether --imbalance-factor has been applied, as it is to CIFAR


def class_identity(name: str) -> str:
    """One spelling for names that look the same: macOS stores an accent apart from its letter."""
    return unicodedata.normalize("NFC", name.strip())


def usual_split(name: str) -> str | None:
    """`train`, `val` or `test`, for the ways people spell them."""
    return _USUAL_SPLITS.get(unicodedata.normalize("NFKC", name).strip().lower())


def split_in_name(path: str) -> str | None:
    """The split that a path such as `data/train-00000.parquet` names, the last if it names several."""
    return next(filter(None, map(usual_split, reversed(re.split(r"[^a-zA-Z]+", path)))), None)


def check_split_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise UserError(f"{name!r} cannot name a split. Use up to 64 letters, digits, '_' and '-'.")


def choose_split[Item](splits: Mapping[str, Item], wanted: str | None, where: object) -> dict[str, Item]:
    """All of a source's own splits, or the one that `--split` asks for."""
    if wanted is None:
        return dict(splits)
    for name in (wanted, usual_split(wanted) or wanted):
        if name in splits:
            return {wanted: splits[name]}
    raise DatasetError(f"{where} has no split {wanted!r}. It has: {', '.join(splits)}.")


def within_limit[Item](items: Iterable[Item], where: object) -> Iterator[Item]:
    for count, item in enumerate(items, 1):
        check_image_count(count, where)
        yield item


def check_image_count(count: int, where: object) -> None:
    if count > MAX_IMAGES:
        raise DatasetError(f"{where} holds more than the limit of {MAX_IMAGES:,} images.")


def refuse_unusable(problems: Mapping[str, str]) -> None:
    if problems:
        raise DatasetError(
            f"{len(problems):,} of the images cannot be used, so nothing was written:\n{itemise(problems)}\n"
            "Mend or remove them, or pass --skip-unreadable to go on without them."
        )


def some(names: Iterable[str]) -> str:
    """The first few names, for a message."""
    first = list(islice(names, 4))
    return ", ".join(map(repr, first[:3])) + (", …" if len(first) > 3 else "")


def counted(count: int, thing: str, things: str = "") -> str:
    return f"{count:,} {thing if count == 1 else things or thing + 's'}"


def itemise(problems: Mapping[str, str], most: int = 50) -> str:
    """Indented `name: cause` lines for a message."""
    lines = [f"  {name}: {cause}" for name, cause in islice(problems.items(), most)]
    if len(problems) > most:
        lines.append(f"  and {len(problems) - most:,} more")
    return "\n".join(lines)
