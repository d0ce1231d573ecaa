"""The commands that adopt and check datasets: `index`, `inspect` and `verify`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tdma_scale.errors import DatasetError

DatasetFolder = Annotated[Path, Argument(help="The dataset's folder. Splits that it has already are kept.")]
DatasetRoot = Annotated[str, Argument(help="A dataset's folder or URL.")]
ClassNames = Annotated[
    Path | None, Option(help="Prompt text for classes named by number or code: lines of `id,text`, or JSON.")
]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Go on without images that cannot be used, and record them.")
]
WorkerCount = Annotated[int | None, Option(min=1, help="Processes. By default, one for each core.")]


def index(
    shards: Annotated[list[str], Argument(help="Tars, a folder of them, or a pattern: train-{000..099}.tar")],
    dataset: DatasetFolder,
    split: Annotated[str, Option(help="The split that they make.")],
    class_names: ClassNames = None,
    skip_unreadable: SkipUnreadable = False,
    workers: WorkerCount = None,
) -> None:
    """Adopt existing WebDataset tars without copying them."""
    from tdma_scale.cli.dataset_tables import print_remarks, print_splits
    from tdma_scale.shards.write.adopting import index_shards
    from tdma_scale.terminal import progress_bar

    noticed: list[str] = []
    with progress_bar() as progress:
        manifest = index_shards(
            shards,
            dataset,
            split=split,
            class_names=class_names,
            skip_unreadable=skip_unreadable,
            workers=workers,
            progress=progress,
            remark=noticed.append,
        )
    print_splits(str(dataset), manifest)
    print_remarks(noticed)


def inspect(
    dataset: DatasetRoot,
    as_json: Annotated[bool, Option("--json", help="Print everything, as JSON.")] = False,
) -> None:
    """Show a dataset's splits, classes and imbalance, and copies of images that would mislead."""
    from tdma_scale.cli import dataset_tables
    from tdma_scale.shards.auditing import find_duplicates
    from tdma_scale.shards.dataset import open_dataset
    from tdma_scale.terminal import progress_bar

    opened = open_dataset(dataset)
    with progress_bar() as progress:
        manifest, found = opened.manifest, find_duplicates(opened, progress)
    if found.identical_only:
        dataset_tables.print_remarks(
            [f"Only identical files are listed, since the images could not be read: {found.identical_only}"]
        )
    if as_json:
        copies = {"duplicates": asdict(found.copies), "identical": asdict(found.identical)}
        print(json.dumps(dataset_tables.summary(manifest) | copies))
        return
    dataset_tables.print_splits(opened.name, manifest)
    dataset_tables.print_classes(manifest)
    dataset_tables.print_duplicates(found)


def verify(dataset: DatasetRoot) -> None:
    """Check every file of a dataset against its checksum, and the manifest against the indexes."""
    from tdma_scale.shards.auditing import check_files, stored_files
    from tdma_scale.shards.dataset import open_dataset
    from tdma_scale.shards.sources.samples import itemise
    from tdma_scale.terminal import progress_bar, results

    opened = open_dataset(dataset)
    count = len(stored_files(opened.manifest))
    with progress_bar() as progress:
        checked = progress.track(check_files(opened), count, description="Verifying")
        faults = {file.path: fault for file, fault in checked if fault}
    if faults:
        raise DatasetError(
            f"{opened.name} is damaged:\n{itemise(faults)}\n"
            "Copy these files again, or repeat the command that made the dataset."
        )
    for split in opened.manifest.splits:
        opened.index(split)  # which refuses a manifest that does not fit it
    results.print(f"All {count:,} files of {opened.name} match their checksums.", soft_wrap=True)
