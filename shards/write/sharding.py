"""`shard_dataset`: from a source of labelled images to a dataset."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.format.manifest import Manifest, Split
from tdma_scale.shards.images import UnreadableImage
from tdma_scale.shards.sources.classes import Classes, settle_classes
from tdma_scale.shards.sources.reading import SourceOptions, read_source
from tdma_scale.shards.sources.samples import TRAIN, VAL, Sample, Source, check_split_name, refuse_unusable
from tdma_scale.shards.workers import Workers
from tdma_scale.shards.write.checking import check_image, digest
from tdma_scale.shards.write.records import Shard, usable_shards, write_index
from tdma_scale.shards.write.selection import hold_out, shuffled, thin
from tdma_scale.shards.write.staging import staging
from tdma_scale.shards.write.writer import shard_name, write_shards

if TYPE_CHECKING:
    from rich.progress import Progress

_SURVEY_JOB = 256  # images


def shard_dataset(
    source: Path,
    dataset: Path,
    *,
    class_names: Path | None = None,
    imbalance_factor: float | None = None,
    seed: int = 0,
    short_side: int | None = None,
    shard_size: int | None = None,
    holdout: float | None = None,
    skip_unreadable: bool = False,
    workers: int | None = None,
    progress: "Progress | None" = None,
    remark: Callable[[str], None] = lambda _: None,
    **source_options: Any,
) -> Manifest:
    """Write `source`'s splits into the folder `dataset`, beside any splits that it already has.

    `source_options` are those of `SourceOptions`. `remark` is given each thing that the user should know.
    """
    options = SourceOptions(**source_options)
    split, list_file = options.split, options.list_file
    _check_options(split, imbalance_factor, short_side, shard_size, holdout)
    for path in (source, list_file, class_names):
        if path is not None and not path.exists():
            raise DatasetError(f"{path} does not exist.")
    pool = Workers(workers, progress)
    with staging(dataset) as stage:
        with (stage.folder / "spool").open("wb") as spool:
            found = read_source(source, spool, options, imbalance_factor, seed)
        factor = None if found.thinned else imbalance_factor
        for line in found.remarks:
            remark(line)
        _check_splits(found, imbalance_factor, holdout)
        labels = {sample.label for samples in found.splits.values() for sample in samples}
        classes = settle_classes(stage.existing, labels, found.number_names, class_names)
        _label_by_id(found, classes)
        _select(found, classes, factor, holdout, seed, skip_unreadable, pool)
        for name, samples in found.splits.items():
            stage.check_free(name, {sample.origin for sample in samples})

        written = {}
        for name, samples in found.splits.items():
            written[name] = write_shards(
                stage.folder,
                name,
                shuffled(samples, seed, "order"),
                classes.positions,
                short_side=short_side,
                shard_size=shard_size,
                workers=pool,
            )
            for shard in written[name]:
                found.unusable.setdefault(name, {}).update(shard.unreadable)
        if not skip_unreadable:
            refuse_unusable({origin: why for part in found.unusable.values() for origin, why in part.items()})
        splits = {
            name: _finish(stage.folder, name, shards, classes, found.unusable[name])
            for name, shards in written.items()
        }
        return stage.commit(classes.names, splits, classes.label_numbers)


def _check_options(
    split: str | None, factor: float | None, short_side: int | None, size: int | None, holdout: float | None
) -> None:
    if split is not None:
        check_split_name(split)
    if factor is not None and not 1 <= factor < math.inf:
        raise UserError(
            f"--imbalance-factor is the largest class over the smallest, such as 100, not {factor:g}."
        )
    if holdout is not None and not 0 < holdout < 1:
        raise UserError(f"--holdout is a fraction between 0 and 1, such as 0.1. It cannot be {holdout:g}.")
    if short_side is not None and short_side < 1:
        raise UserError(f"--short-side is a number of pixels, such as 256. It cannot be {short_side}.")
    if size is not None and size < 1:
        raise UserError(f"--shard-size is a size such as 100MB. It cannot be {size}.")


def _check_splits(found: Source, factor: float | None, holdout: float | None) -> None:
    for option, value in (("--imbalance-factor", factor), ("--holdout", holdout)):
        if value is not None and TRAIN not in found.splits:
            raise UserError(f"{option} works on the train split, and this writes {', '.join(found.splits)}.")
    if holdout is not None and VAL in found.splits:
        raise UserError(
            f"--holdout makes a split {VAL!r}, and the source has one. Leave it out, or pass --split train."
        )


def _label_by_id(found: Source, classes: Classes) -> None:
    if any(label != name for label, name in classes.ids.items()):
        for name, samples in found.splits.items():
            found.splits[name] = [sample._replace(label=classes.ids[sample.label]) for sample in samples]


def _select(
    found: Source,
    classes: Classes,
    factor: float | None,
    holdout: float | None,
    seed: int,
    skip_unreadable: bool,
    pool: Workers,
) -> None:
    """Thin the train split, and then move a share of it to the validation split."""
    if factor is None and holdout is None:
        return
    train, digests = found.splits[TRAIN], {}
    if skip_unreadable or holdout is not None:
        # Files that will be skipped go first, so that none counts as a class's last image.
        jobs = [train[start : start + _SURVEY_JOB] for start in range(0, len(train), _SURVEY_JOB)]
        surveys = pool.run(partial(_survey, decode=skip_unreadable), jobs, [*map(len, jobs)], "Reading train")
        for sample, result in zip(train, (result for survey in surveys for result in survey), strict=True):
            if isinstance(result, str):
                found.unusable.setdefault(TRAIN, {})[sample.origin] = result
            else:
                digests[sample] = result
        train = [sample for sample in train if sample in digests]
    if factor is not None:
        train = thin(train, list(classes.positions), factor, seed)
    if holdout is not None:
        train, found.splits[VAL] = hold_out(train, digests, holdout, seed)
    found.splits[TRAIN] = train


def _survey(samples: Sequence[Sample], decode: bool) -> list[int | str]:
    """Each image's digest, or why it is unreadable."""
    results: list[int | str] = []
    for sample in samples:
        try:
            data = sample.read()
            if decode:
                check_image(data)
            results.append(digest(data))
        except UnreadableImage as error:
            results.append(str(error))
    return results


def _finish(
    folder: Path, split: str, shards: list[Shard], classes: Classes, skipped: dict[str, str]
) -> Split:
    shards = usable_shards(split, shards, skipped)
    # A shard of nothing but skipped files leaves no gap in the numbering.
    names = [shard.path.replace(folder / shard_name(split, n)).name for n, shard in enumerate(shards)]
    return write_index(folder, split, shards, names, classes.positions, len(classes.names), skipped)
