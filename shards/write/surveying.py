"""Checks images before any is written, for choices that depend on them all. None is then decoded again."""

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tdma_scale.shards.images import UnreadableImage, quiet_decoders
from tdma_scale.shards.sources.samples import Sample
from tdma_scale.shards.workers import Workers
from tdma_scale.shards.write.checking import CheckedImage, Rendering, check_samples, digest

_JOB_IMAGES, _JOB_BYTES = 256, 20_000_000


class Surveyed(NamedTuple):
    image: CheckedImage  # without its bytes
    shrunk: Sample | None  # where they are, if they are not the source's


def survey(
    samples: Sequence[Sample], rendering: Rendering, scratch: Path, workers: Workers
) -> tuple[dict[Sample, Surveyed], dict[str, str]]:
    """The images that can be used, and why each of the others cannot."""
    usual_size = sum(sample.size for sample in samples) // max(1, len(samples))
    step = max(1, min(_JOB_IMAGES, _JOB_BYTES // (usual_size + 1), len(samples) // 16))
    jobs = [(scratch / f"spool-{at}", samples[at : at + step]) for at in range(0, len(samples), step)]
    work = partial(_survey, rendering=rendering)
    parts = workers.run(work, jobs, [len(job) for _, job in jobs], "Reading train")
    usable, unreadable = {}, {}
    for sample, result in zip(samples, (result for part in parts for result in part), strict=True):
        if isinstance(result, str):
            unreadable[sample.origin] = result
        else:
            usable[sample] = result
    return usable, unreadable


def recalled(samples: Sequence[Sample], surveyed: Sequence[Surveyed]) -> Iterator[CheckedImage | str]:
    """`check_samples` for samples that have been surveyed."""
    for sample, (image, shrunk) in zip(samples, surveyed, strict=True):
        try:
            data = (shrunk or sample).read()
        except UnreadableImage as error:
            yield str(error)
            continue
        unchanged = shrunk or digest(data) == image.digest
        yield image._replace(data=data) if unchanged else "it changed while it was being sharded"


@quiet_decoders()
def _survey(job: tuple[Path, Sequence[Sample]], rendering: Rendering) -> list[Surveyed | str]:
    with job[0].open("wb") as spool:

        def kept(image: CheckedImage) -> Surveyed:
            shrunk = Sample.spooled("", "", image.data, spool) if image.shrunk else None
            return Surveyed(image._replace(data=b""), shrunk)

        return [one if isinstance(one, str) else kept(one) for one in check_samples(job[1], rendering)]
