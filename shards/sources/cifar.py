"""The CIFAR-10 and CIFAR-100 Python archives, packed or unpacked. They are pickles; nothing in them runs."""

import io
import pickle
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tdma_scale.errors import DatasetError
from tdma_scale.shards.images import IMAGE_SUFFIXES
from tdma_scale.shards.sources.omissions import Omissions
from tdma_scale.shards.sources.samples import TEST, TRAIN, Sample, Source, choose_split
from tdma_scale.shards.write.selection import long_tail_counts

ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
_SIDE = 32
_LARGEST_MEMBER = 400_000_000  # CIFAR-100's training batch has 155 MB
_FOLDERS = ("", "cifar-10-batches-py", "cifar-100-python")
# For each archive's file of class names: the key of the names, the key of the labels, and the batches.
_LAYOUTS = {
    "batches.meta": (
        "label_names",
        "labels",
        {TRAIN: [f"data_batch_{number}" for number in range(1, 6)], TEST: ["test_batch"]},
    ),
    "meta": ("fine_label_names", "fine_labels", {TRAIN: ["train"], TEST: ["test"]}),
}
_MEMBERS = {
    *_LAYOUTS,
    *(name for *_, splits in _LAYOUTS.values() for part in splits.values() for name in part),
}


def is_cifar(source: Path) -> bool:
    return bool(_unpacked(source)) if source.is_dir() else source.name.lower().endswith(ARCHIVE_SUFFIXES)


def read_cifar(
    source: Path,
    spool: BinaryIO,
    split: str | None,
    imbalance_factor: float | None,
    seed: int,
    omissions: Omissions,
) -> Source:
    """Read the images, thinning the train split to the published long-tail subset."""
    try:
        stored = {name: _load(file, source) for name, file in _members(source)}
        meta = next((name for name in _LAYOUTS if name in stored), None)
        if meta is None:
            raise DatasetError(
                f"{source} is not a CIFAR Python archive. Unpack an archive of images and shard the folder, "
                "or adopt WebDataset tars with `tdma-scale index`."
            )
        names_key, labels_key, splits = _LAYOUTS[meta]
        names = [_text(name) for name in stored[meta][names_key]]
        found = Source({}, {str(number): name for number, name in enumerate(names)}, thinned=True)
        for name, batches in choose_split(splits, split, source).items():
            pixels = np.concatenate([np.frombuffer(stored[batch]["data"].raw, np.uint8) for batch in batches])
            labels = np.concatenate([np.array(stored[batch][labels_key], np.int64) for batch in batches])
            images = pixels.reshape(len(labels), 3, _SIDE, _SIDE).transpose(0, 2, 3, 1)
            rows = np.arange(len(labels))
            if name == TRAIN and imbalance_factor is not None:
                rows = _published_subset(labels, len(names), imbalance_factor, seed)
            found.splits[name] = [
                Sample.spooled(f"{name}#{row}", str(labels[row]), _png(images[row]), spool)
                for row in rows
                if not omissions.exclude(f"{name}#{row}")
            ]
        return found
    except DatasetError:
        raise
    except (
        *(tarfile.TarError, zlib.error, pickle.UnpicklingError, EOFError),
        *(AttributeError, LookupError, TypeError, ValueError),
    ) as error:
        raise DatasetError(f"{source} is damaged or cut short ({error!r}). Download it again.") from error


def _published_subset(labels: NDArray[np.int64], classes: int, factor: float, seed: int) -> NDArray[np.intp]:
    """The choice made by Cao et al.'s LDAM code, which later work reuses, with its default seed of 0.

    One legacy NumPy generator shuffles each class's rows in turn, and the first of them are kept.
    """
    generator = np.random.RandomState(seed % 2**32)
    counts = long_tail_counts(len(labels) // classes, classes, factor)
    return np.concatenate(
        [generator.permutation(np.flatnonzero(labels == label))[:count] for label, count in enumerate(counts)]
    )


def _unpacked(source: Path) -> list[Path]:
    return [source / folder for folder in _FOLDERS for meta in _LAYOUTS if _is_meta(source / folder / meta)]


def _is_meta(file: Path) -> bool:
    return file.is_file() and any((file.parent / name).is_file() for name in ("test", "test_batch"))


def _members(source: Path) -> Iterator[tuple[str, IO[bytes]]]:
    if source.is_dir():
        folder, *others = _unpacked(source)
        if others:
            raise DatasetError(f"{source} holds both {folder.name} and {others[0].name}. Give one of them.")
        for name in sorted(_MEMBERS):
            if (folder / name).is_file():
                with (folder / name).open("rb") as file:
                    yield name, file
        return
    with tarfile.open(source) as archive:
        for member in archive:
            name = PurePosixPath(member.name).name
            if member.isfile() and name in _MEMBERS and member.size <= _LARGEST_MEMBER:
                content = archive.extractfile(member)
                assert content is not None
                yield name, content
            elif member.isfile() and name.lower().endswith(IMAGE_SUFFIXES):
                return  # Some other archive, which may be far too large to read to its end.


class _Array:
    """Stands in for NumPy's arrays and types while unpickling, and only keeps the bytes."""

    def __init__(self, *arguments: object) -> None:
        self.raw: Any = arguments[0] if arguments else None  # where protocol 5 puts them

    def __setstate__(self, state: tuple[object, ...]) -> None:
        self.raw = state[-1]


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in (
            "_reconstruct",
            "_frombuffer",
            "ndarray",
            "dtype",
        ):
            return _Array
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes in the old protocols
            return lambda text, _: str.encode(text, "latin-1")
        raise DatasetError(f"it asks to run {module}.{name}")


def _load(file: IO[bytes], source: Path) -> dict[str, Any]:
    try:
        return {_text(key): value for key, value in _DataUnpickler(file, encoding="bytes").load().items()}
    except DatasetError as error:
        raise DatasetError(f"{source} is not an official CIFAR archive: {error}. Nothing was run.") from None


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def _png(pixels: NDArray[np.uint8]) -> bytes:
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "PNG", compress_level=1)
    return encoded.getvalue()
