"""Cuts a split into shards, and writes each as a WebDataset tar."""

import sys
import tarfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any, BinaryIO

from tdma_scale.shards.images import quiet_decoders
from tdma_scale.shards.sources.samples import Sample
from tdma_scale.shards.workers import Workers
from tdma_scale.shards.write.checking import LOSSLESS_UP_TO, Rendering, check_samples
from tdma_scale.shards.write.records import Contents, Shard, seal
from tdma_scale.shards.write.surveying import Surveyed, recalled

# By default a split has enough shards to write and stream in parallel, within these sizes.
USUAL_SHARDS, SMALLEST_SHARD, LARGEST_SHARD = 16, 1_000_000, 100_000_000
_BUFFER = 1 << 18
_RECORD_OVERHEAD = 3 * tarfile.BLOCKSIZE  # two headers and the label
_TAR_ENDING = tarfile.RECORDSIZE + 2 * tarfile.BLOCKSIZE  # at most


@dataclass(frozen=True)
class _Job:
    path: Path
    first_key: int
    samples: Sequence[Sample]
    numbers: list[int]  # of their classes
    surveyed: Sequence[Surveyed]  # for each sample, or empty


def shard_name(split: str, number: int) -> str:
    return f"{split}-{number:06d}.tar"


def write_shards(
    folder: Path,
    split: str,
    samples: Sequence[Sample],
    numbers: Mapping[str, int],
    surveyed: Sequence[Surveyed],
    *,
    rendering: Rendering,
    shard_size: int | None,
    workers: Workers,
) -> list[Shard]:
    """Write `samples` in order. The cuts are made first, so the bytes do not depend on the workers."""
    jobs = []
    for number, cut in enumerate(_cuts(samples, rendering.short_side, shard_size)):
        classes = [numbers[sample.label] for sample in samples[cut]]
        jobs.append(_Job(folder / shard_name(split, number), cut.start, samples[cut], classes, surveyed[cut]))
    sizes = [len(job.samples) for job in jobs]
    return workers.run(partial(_write, rendering=rendering), jobs, sizes, f"Writing {split}")


def _cuts(samples: Sequence[Sample], short_side: int | None, shard_size: int | None) -> list[slice]:
    sizes = [sample.size for sample in samples]
    if short_side is not None:
        usual = int(short_side**2 * (3 if short_side <= LOSSLESS_UP_TO else 0.5))  # for a 4:3 photo
        sizes = [min(size, usual) for size in sizes]
    sizes = [size + -size % tarfile.BLOCKSIZE + _RECORD_OVERHEAD for size in sizes]
    if shard_size is None:
        # The slack keeps a last, tiny shard from being left over.
        even = sum(sizes) // USUAL_SHARDS + sum(sizes) // len(sizes) + _TAR_ENDING
        shard_size = min(max(even, SMALLEST_SHARD), LARGEST_SHARD)
    cuts, start, filled = [], 0, _TAR_ENDING
    for position, size in enumerate(sizes):
        if filled + size > shard_size and position > start:
            cuts.append(slice(start, position))
            start, filled = position, _TAR_ENDING
        filled += size
    return [*cuts, slice(start, len(sizes))]


@cache
def _writer_module() -> Any:
    """`webdataset.writer`, under a name of its own and without its package's `__init__`.

    That imports torch, which takes several times as long as sharding a thousand photos.
    """
    package = find_spec("webdataset")
    assert package is not None
    alias = ModuleSpec("_webdataset", None)
    alias.submodule_search_locations = package.submodule_search_locations
    sys.modules[alias.name] = module_from_spec(alias)
    return import_module(f"{alias.name}.writer")


def _tar_writer(file: BinaryIO) -> Any:
    class FileWriter(_writer_module().TarWriter):  # type: ignore[misc]
        @staticmethod
        def tarmode(*_: object) -> str:
            return "w"  # The usual "w|" suits pipes, and copies every image several times.

    writer = FileWriter(file, encoder=False, mtime=0)
    writer.tarstream.format = tarfile.USTAR_FORMAT
    writer.tarstream.copybufsize = _BUFFER
    return writer


@quiet_decoders()
def _write(job: _Job, rendering: Rendering) -> Shard:
    contents = Contents()
    images = recalled(job.samples, job.surveyed) if job.surveyed else check_samples(job.samples, rendering)
    with job.path.open("wb", buffering=_BUFFER) as file, _tar_writer(file) as tar:
        for position, (sample, number, image) in enumerate(
            zip(job.samples, job.numbers, images, strict=True), job.first_key
        ):
            if isinstance(image, str):
                contents.unreadable[sample.origin] = image
                continue
            key = f"{position:09d}"
            offset = tar.tarstream.offset + tarfile.BLOCKSIZE
            # Two calls, because one would sort the members, and `offset` needs the image first.
            tar.write({"__key__": key, image.extension: image.data})
            tar.write({"__key__": key, "cls": b"%d" % number})
            contents.add(sample, image, offset, tar.tarstream.offset)
    return seal(job.path, contents)
