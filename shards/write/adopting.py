"""`index_shards`: makes a dataset of WebDataset tars that exist already, and leaves them where they are."""

import glob
import json
import os
import tarfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tdma_scale.errors import DatasetError
from tdma_scale.shards.format.manifest import Manifest
from tdma_scale.shards.images import IMAGE_SUFFIXES, UnreadableImage, quiet_decoders
from tdma_scale.shards.read.location import check_local
from tdma_scale.shards.sources.classes import settle_classes
from tdma_scale.shards.sources.samples import (
    Sample,
    check_image_count,
    check_split_name,
    choose_split,
    refuse_unusable,
    split_in_name,
    within_limit,
)
from tdma_scale.shards.walking import is_litter
from tdma_scale.shards.workers import Workers
from tdma_scale.shards.write.checking import Rendering, check_samples
from tdma_scale.shards.write.records import (
    Contents,
    Shard,
    remark_on_clipped,
    seal,
    usable_shards,
    write_index,
)
from tdma_scale.shards.write.staging import staging
from tdma_scale.shards.write.windowing import with_window

if TYPE_CHECKING:
    from rich.progress import Progress

_LABEL_SUFFIXES = (".cls", ".json")  # in order of preference


def index_shards(
    shards: Sequence[str | Path],
    dataset: Path,
    *,
    split: str,
    class_names: Path | None = None,
    skip_unreadable: bool = False,
    workers: int | None = None,
    progress: "Progress | None" = None,
    remark: Callable[[str], None] = lambda _: None,
) -> Manifest:
    """Add a split made of `shards`: tars, folders of tars, or patterns like `train-{000..099}.tar`."""
    check_split_name(split)
    if class_names is not None and not class_names.exists():
        check_local(class_names, "--class-names")
        raise DatasetError(f"{class_names} does not exist.")
    # A link keeps its own name: in a download cache, its target is named by a checksum.
    tars = list(
        dict.fromkeys(tar.parent.resolve() / tar.name for one in shards for tar in _tars(str(one), split))
    )
    with staging(dataset) as stage, Workers(workers, progress) as pool:

        def scan(rendering: Rendering) -> list[Shard]:
            return pool.run(partial(_scan, rendering=rendering), tars, [1] * len(tars), f"Indexing {split}")

        def samples() -> list[list[Sample]]:
            listed = pool.run(_samples, tars, [1] * len(tars), f"Listing {split}")
            return [[sample for usable, _ in listed for sample in usable]]

        scanned, rendering = with_window(scan, None, stage.existing, samples, pool, remark)
        check_image_count(sum(len(shard.rows) for shard in scanned), f"The split {split!r}")
        skipped = {origin: why for shard in scanned for origin, why in shard.contents.unreadable.items()}
        usable = usable_shards(split, scanned, skipped)
        if not skip_unreadable:
            refuse_unusable(skipped)
        labels = {label for shard in usable for label in shard.contents.labels}
        classes = settle_classes(stage.existing, labels, {}, class_names)
        positions = classes.positions
        numbers = {label: positions[name] for label, name in classes.ids.items()}
        paths = [os.path.relpath(shard.path, dataset.resolve()) for shard in usable]
        entry = write_index(stage.folder, split, usable, paths, numbers, list(positions), skipped)
        remark_on_clipped(usable, remark)
        return stage.commit(classes.names, {split: entry}, classes.label_numbers, rendering)


def _tars(pattern: str, split: str) -> list[Path]:
    if "://" in pattern or pattern.startswith("pipe:"):
        raise DatasetError("Only tars on a mounted disk can be indexed. Download or mount them first.")
    if Path(pattern).is_dir():
        return _tars_of_split(Path(pattern), split)
    if Path(pattern).is_file():
        return [Path(pattern)]
    from braceexpand import braceexpand

    tars: list[Path] = []
    for name in braceexpand(pattern) if pattern.count("{") == pattern.count("}") else [pattern]:
        matches = sorted(glob.glob(name))  # noqa: PTH207 (the pattern may be absolute)
        if not matches:
            check_local(name, "A tar's path")
            raise DatasetError(f"{name} does not exist.")
        tars += map(Path, matches)
    return tars


def _tars_of_split(folder: Path, split: str) -> list[Path]:
    """A folder's tars; where their names tell of several splits, only this split's."""
    splits = defaultdict(list)
    for tar in sorted(folder.glob("*.tar")):
        if not is_litter(tar.name):
            splits[split_in_name(tar.name) or "unnamed"].append(tar)
    if not splits:
        raise DatasetError(f"{folder} holds no .tar files. Compressed tars must be decompressed first.")
    return splits.popitem()[1] if len(splits) == 1 else choose_split(splits, split, folder)[split]


@quiet_decoders()
def _scan(path: Path, rendering: Rendering) -> Shard:
    samples, unlabelled = _samples(path)
    contents = Contents(unreadable=unlabelled)
    for sample, image in zip(samples, check_samples(samples, rendering), strict=True):
        if isinstance(image, str):
            contents.unreadable[sample.origin] = image
        else:
            contents.add(sample, image, sample.offset, sample.offset + sample.size)
    return seal(path, contents)


def _samples(path: Path) -> tuple[list[Sample], dict[str, str]]:
    """The tar's images that have a label, in order, and what is wrong with each other sample."""
    samples, faults = [], {}
    for image, label in sorted(_pairs(_members(path)), key=lambda pair: pair[0].offset):
        origin = f"{path.name}/{image.origin}"
        try:
            if label is None:
                raise UnreadableImage("no label: its sample needs a .cls, or a .json with a `label`")
            text = _label(label)
            if image is label:
                raise UnreadableImage("a label with no image")
            samples.append(image._replace(origin=origin, label=text))
        except UnreadableImage as error:
            faults[origin] = str(error)
    return samples, faults


def _members(path: Path) -> list[Sample]:
    """Where each file of the tar lies."""
    try:
        with tarfile.open(path, "r:") as tar, path.open("rb") as file:
            members = [
                Sample(member.name, "", str(path), member.size, member.offset_data)
                for member in within_limit(tar, path)
                if (member.isfile() and not member.issparse())
                and not is_litter(member.name.rpartition("/")[2])
            ]
            # tarfile takes a missing or damaged header for the end of the archive.
            if os.pread(file.fileno(), tarfile.BLOCKSIZE, tar.offset) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no header and no ending at byte {tar.offset:,}")
            return members
    except tarfile.TarError as error:
        raise DatasetError(
            f"{path} is not a whole, uncompressed tar ({error}). Decompress it, or copy it again."
        ) from error


def _pairs(members: Sequence[Sample]) -> Iterator[tuple[Sample, Sample | None]]:
    """Each image with the file of its label. A `.cls` that has no image is paired with itself."""
    samples = defaultdict(list)
    for member in members:
        folder, _, name = member.origin.rpartition("/")
        samples[folder, name.partition(".")[0]].append(member)  # WebDataset's key ends at the first dot
    for files in samples.values():
        images = [file for file in files if file.origin.lower().endswith(IMAGE_SUFFIXES)]
        labels = [file for suffix in _LABEL_SUFFIXES for file in files if file.origin.endswith(suffix)]
        if not images:
            yield from ((label, label) for label in labels if label.origin.endswith(".cls"))
        elif len(images) == 1:
            yield images[0], next(iter(labels), None)
        else:
            yield from _pairs_by_stem(images, labels)


def _pairs_by_stem(images: list[Sample], labels: list[Sample]) -> Iterator[tuple[Sample, Sample | None]]:
    """Several images share a key where names hold dots, or where a sample has a mask like `7.mask.png`."""
    by_stem = {_stem(label): label for label in reversed(labels)}
    stems = Counter(map(_stem, images))
    for image in images:
        stem = _stem(image)
        if stems[stem] > 1:
            raise DatasetError(
                f"{image.file} has several images for the sample {stem!r}. Keep one for each label."
            )
        if stem in by_stem or stem.rpartition(".")[0] not in stems:
            yield image, by_stem.get(stem)


def _stem(member: Sample) -> str:
    return member.origin.rpartition(".")[0]


def _label(member: Sample) -> str:
    data = member.read()
    try:
        label = json.loads(data)["label"] if member.origin.endswith(".json") else data.decode()
    except (ValueError, KeyError, TypeError):
        label = None
    if not isinstance(label, int | str) or str(label).strip() in ("", "-1"):
        raise UnreadableImage(f"{member.origin} holds no label")
    return str(label).strip()
