"""The `shard` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tdma_scale.cli.datasets import ClassNames, DatasetFolder, SkipUnreadable, WorkerCount
from tdma_scale.shards.sizes import parse_size


def shard(
    source: Annotated[
        Path, Argument(help="Class folders, a CSV or TSV table, Parquet files, or a CIFAR Python archive.")
    ],
    dataset: DatasetFolder,
    split: Annotated[
        str | None, Option(help="Write this split only. By default, the source's own splits, or else train.")
    ] = None,
    list_file: Annotated[
        Path | None, Option("--list", help="A table or `path label` list of images in the folder SOURCE.")
    ] = None,
    path_column: Annotated[
        str | None,
        Option(metavar="NAME", help="The column of images, by heading or number, if that is unclear."),
    ] = None,
    label_column: Annotated[
        str | None,
        Option(metavar="NAME", help="The column of labels, likewise. One-hot columns: cat,dog,bird."),
    ] = None,
    class_level: Annotated[
        str | None,
        Option(metavar="LEVEL", help="Which nested folders are the classes: 1, 2, `last`, or 1,2 for both."),
    ] = None,
    exclude: Annotated[
        list[str] | None,
        Option(metavar="GLOB", help="Leave out files or folders, such as '*_mask.png'. Repeats."),
    ] = None,
    drop_label: Annotated[
        list[str] | None, Option(metavar="NAME", help="Leave out a class. Repeats.")
    ] = None,
    keep_masks: Annotated[
        bool, Option("--keep-masks", help="Take files that look like masks as pictures.")
    ] = False,
    whole_labels: Annotated[
        bool, Option("--whole-labels", help="Take a cell that looks like several labels as one class.")
    ] = False,
    class_names: ClassNames = None,
    add_class: Annotated[
        list[str] | None, Option(metavar="NAME", help="A class that has a name and no image yet. Repeats.")
    ] = None,
    relabel: Annotated[
        list[Path] | None,
        Option(metavar="TABLE", help="Corrections, such as `audit --csv` prints. Repeats."),
    ] = None,
    imbalance_factor: Annotated[
        float | None,
        Option(help="Thin the train split until its largest class is this many times its smallest."),
    ] = None,
    seed: Annotated[int, Option(help="Decides the order, the thinning and the holdout.")] = 0,
    short_side: Annotated[
        int | None, Option(metavar="PX", help="Shrink larger images to this. By default, bytes are kept.")
    ] = None,
    shard_size: Annotated[
        str | None,
        Option(metavar="SIZE", help="Such as 50MB. By default, from 1 to 100 MB to suit the split."),
    ] = None,
    holdout: Annotated[
        float | None,
        Option(metavar="FRACTION", help="Move this share of each training class to a split `val`."),
    ] = None,
    group_column: Annotated[
        str | None,
        Option(metavar="NAME", help="Images that share this column stay on one side of --holdout."),
    ] = None,
    group_pattern: Annotated[
        str | None, Option(metavar="REGEX", help="Likewise, images in whose paths this finds the same text.")
    ] = None,
    skip_unreadable: SkipUnreadable = False,
    workers: WorkerCount = None,
) -> None:
    """Check labelled images and write them as WebDataset shards."""
    from tdma_scale.cli.dataset_tables import print_classes, print_remarks, print_splits
    from tdma_scale.shards.write.sharding import shard_dataset
    from tdma_scale.terminal import progress_bar

    size = None if shard_size is None else parse_size(shard_size, "--shard-size")
    noticed: list[str] = []
    with progress_bar() as progress:
        manifest = shard_dataset(
            source,
            dataset,
            split=split,
            list_file=list_file,
            path_column=path_column,
            label_column=label_column,
            class_level=class_level,
            exclude=exclude or (),
            drop_labels=drop_label or (),
            keep_masks=keep_masks,
            whole_labels=whole_labels,
            group_column=group_column,
            group_pattern=group_pattern,
            class_names=class_names,
            added_classes=add_class or (),
            corrections=relabel or (),
            imbalance_factor=imbalance_factor,
            seed=seed,
            short_side=short_side,
            shard_size=size,
            holdout=holdout,
            skip_unreadable=skip_unreadable,
            workers=workers,
            progress=progress,
            remark=noticed.append,
        )
    print_splits(str(dataset), manifest)
    print_classes(manifest)
    print_remarks(noticed)
