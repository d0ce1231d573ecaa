"""Checks images before any is written, for choices that depend on them all. None is then decoded again."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tdma_scale.shards.images import UnreadableImage, quiet_decoders
from tdma_scale.shards.sources.samples import Sample
from tdma_scale.shards.workers import Workers
from tdma_scale.shards.write.checking import CheckedImage, Rendering, check_image, digest

_JOB_IMAGES, _JOB_BYTES = 256, 20_000_000


class Surveyed(NamedTuple):
    image: CheckedImage  # without its bytes
    digest: int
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


def prepared(sample: Sample, surveyed: Surveyed | None, rendering: Rendering) -> tuple[CheckedImage, int]:
    """The image as it is to be stored, and the digest of its source."""
    if surveyed is not None and surveyed.shrunk is not None:
        return surveyed.image._replace(data=surveyed.shrunk.read()), surveyed.digest
    data = sample.read()
    found = digest(data)
    if surveyed is not None and found == surveyed.digest:
        return surveyed.image._replace(data=data), found
    return check_image(data, rendering), found


@quiet_decoders()
def _survey(job: tuple[Path, Sequence[Sample]], rendering: Rendering) -> list[Surveyed | str]:
    results: list[Surveyed | str] = []
    with job[0].open("wb") as spool:
        for sample in job[1]:
            try:
                data = sample.read()
                image = check_image(data, rendering)
            except UnreadableImage as error:
                results.append(str(error))
                continue
            shrunk = None if image.data is data else Sample.spooled("", "", image.data, spool)
            results.append(Surveyed(image._replace(data=b""), digest(data), shrunk))
    return results
