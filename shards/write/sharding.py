"""`shard_dataset`: from a source of labelled images to a dataset."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tdma_scale.errors import DatasetError, UserError
from tdma_scale.shards.format.manifest import Manifest, Split
from tdma_scale.shards.read.location import check_local
from tdma_scale.shards.sources.classes import Classes, settle_classes
from tdma_scale.shards.sources.reading import SourceOptions, read_source
from tdma_scale.shards.sources.relabelling import relabel
from tdma_scale.shards.sources.samples import (
    TRAIN,
    VAL,
    Sample,
    Source,
    check_split_name,
    refuse_unusable,
)
from tdma_scale.shards.workers import Workers
from tdma_scale.shards.write.checking import Rendering
from tdma_scale.shards.write.holdout import hold_out, holdout_remarks, shared_group_remarks
from tdma_scale.shards.write.records import Shard, remark_on_clipped, usable_shards, write_index
from tdma_scale.shards.write.selection import shuffled, thin
from tdma_scale.shards.write.staging import staging
from tdma_scale.shards.write.surveying import Surveyed, survey
from tdma_scale.shards.write.windowing import with_window
from tdma_scale.shards.write.writer import shard_name, write_shards

if TYPE_CHECKING:
    from rich.progress import Progress


@dataclass
class _Selection:
    """The samples of each split, and what was learnt in choosing them."""

    splits: dict[str, list[Sample]]
    surveyed: dict[Sample, Surveyed] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)  # of the train split
    groups: dict[Sample, int] = field(default_factory=dict)  # with their near-copies


def shard_dataset(
    source: Path,
    dataset: Path,
    *,
    class_names: Path | None = None,
    added_classes: Sequence[str] = (),
    corrections: Sequence[Path] = (),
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
    files = [("The source", source), ("--list", list_file), ("--class-names", class_names)]
    for what, path in files + [("--relabel", table) for table in corrections]:
        if path is not None and not path.exists():
            check_local(path, what)
            raise DatasetError(f"{path} does not exist.")
    with staging(dataset) as stage, Workers(workers, progress) as pool:
        with (stage.folder / "spool").open("wb") as spool:
            found = read_source(source, spool, options, imbalance_factor, seed)
        factor = None if found.thinned else imbalance_factor
        for line in found.remarks:
            remark(line)
        _check_splits(found, imbalance_factor, holdout)
        labels = {sample.label for samples in found.splits.values() for sample in samples}
        classes = settle_classes(stage.existing, labels, found.number_names, class_names, added_classes)
        _label_by_id(found, classes)
        class_ids = list(classes.positions)
        if corrections:
            remark(relabel(found, corrections, classes.positions))

        def write(rendering: Rendering) -> tuple[_Selection, dict[str, list[Shard]]]:
            chosen = _Selection(dict(found.splits))
            look = partial(_look, chosen, stage.folder, pool)
            if factor is not None:
                if skip_unreadable:  # Those go first, so that none counts as a class's last image.
                    look(replace(rendering, short_side=None))
                chosen.splits[TRAIN] = thin(chosen.splits[TRAIN], class_ids, factor, seed)
                if short_side is not None:
                    chosen.surveyed = {}
            if holdout is not None:
                if not chosen.surveyed:
                    look(rendering)
                if not (skip_unreadable and chosen.splits[TRAIN]):
                    refuse_unusable(chosen.unreadable)
                chosen.splits[TRAIN], chosen.splits[VAL], chosen.groups = hold_out(
                    chosen.splits[TRAIN], chosen.surveyed, holdout, seed
                )
            for name, samples in chosen.splits.items():
                stage.check_free(name, {sample.origin for sample in samples})
            return chosen, {
                name: _write(stage.folder, name, chosen, classes, seed, rendering, shard_size, pool)
                for name in chosen.splits
            }

        train_first = [found.splits[name] for name in sorted(found.splits, key=lambda name: name != TRAIN)]
        (chosen, written), rendering = with_window(
            write, short_side, stage.existing, lambda: train_first, pool, remark
        )
        unusable = {name: dict(found.unusable.get(name, {})) for name in {*found.unusable, *written}}
        unusable.get(TRAIN, {}).update(chosen.unreadable)
        for name, shards in written.items():
            for shard in shards:
                unusable[name].update(shard.contents.unreadable)
        if not skip_unreadable:
            refuse_unusable(
                {origin: why for name in sorted(unusable) for origin, why in unusable[name].items()}
            )
        divided = (TRAIN, VAL) if holdout is not None else ()
        splits = {
            name: _finish(stage.folder, name, shards, classes, unusable[name], name in divided)
            for name, shards in written.items()
        }
        manifest = stage.commit(classes.names, splits, classes.label_numbers, rendering)
    remark_on_clipped((shard for shards in written.values() for shard in shards), remark)
    for line in shared_group_remarks(found.splits):
        remark(line)
    if holdout is not None:
        for line in holdout_remarks(chosen.splits[TRAIN], chosen.splits[VAL], chosen.groups):
            remark(line)
    return manifest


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


def _look(chosen: _Selection, scratch: Path, pool: Workers, rendering: Rendering) -> None:
    """Check the train split's images, and drop those that cannot be used."""
    chosen.surveyed, unreadable = survey(chosen.splits[TRAIN], rendering, scratch, pool)
    chosen.unreadable |= unreadable
    chosen.splits[TRAIN] = [sample for sample in chosen.splits[TRAIN] if sample in chosen.surveyed]


def _write(
    folder: Path,
    split: str,
    chosen: _Selection,
    classes: Classes,
    seed: int,
    rendering: Rendering,
    shard_size: int | None,
    pool: Workers,
) -> list[Shard]:
    samples = shuffled(chosen.splits[split], seed, "order")
    of_train = split == TRAIN or (split == VAL and bool(chosen.groups))
    surveyed = [chosen.surveyed[sample] for sample in samples] if chosen.surveyed and of_train else []
    if chosen.groups and of_train:
        samples = [sample._replace(group=str(chosen.groups[sample])) for sample in samples]
    return write_shards(
        folder,
        split,
        samples,
        classes.positions,
        surveyed,
        rendering=rendering,
        shard_size=shard_size,
        workers=pool,
    )


def _finish(
    folder: Path, split: str, shards: list[Shard], classes: Classes, skipped: dict[str, str], clustered: bool
) -> Split:
    shards = usable_shards(split, shards, skipped)
    # A shard of nothing but skipped files leaves no gap in the numbering.
    names = [shard.path.replace(folder / shard_name(split, n)).name for n, shard in enumerate(shards)]
    positions = classes.positions
    return write_index(folder, split, shards, names, positions, list(positions), skipped, clustered=clustered)
