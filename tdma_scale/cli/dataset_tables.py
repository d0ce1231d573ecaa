"""What the dataset commands print."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich import box, filesize
from rich.table import Column, Table

from tdma_scale.results.escaping import printable
from tdma_scale.results.metrics import shot_groups
from tdma_scale.shards.format.manifest import Manifest, Split
from tdma_scale.shards.sources.samples import TRAIN, itemise, some
from tdma_scale.terminal import remarks, results

if TYPE_CHECKING:
    from tdma_scale.shards.auditing import Copy, Findings

_SHOWN = 10  # items of a long list; --json has them all
_BAR_WIDTH = 20


def summary(manifest: Manifest) -> dict[str, Any]:
    train = manifest.splits.get(TRAIN)
    groups = shot_groups(train.class_counts) if train else {}
    return {
        "classes": [asdict(name) for name in manifest.classes],
        "shot_groups": {name: int(members.sum()) for name, members in groups.items()},
        "window": manifest.window,
        "splits": {
            name: {
                "samples": split.samples,
                "class_counts": split.class_counts,
                "imbalance_factor": _imbalance(split),
                "shards": len(split.shards),
                "bytes": sum(shard.bytes for shard in split.shards),
                "image_shape": split.image_shape,
                "skipped": split.skipped,
            }
            for name, split in manifest.splits.items()
        },
    }


def print_splits(where: str, manifest: Manifest) -> None:
    facts = summary(manifest)
    _say(f"{where}: {len(manifest.classes):,} classes")
    table = _table(["split"], ["images", "classes", "imbalance", "shards", "size"])
    for name, split in facts["splits"].items():
        present = sum(count > 0 for count in split["class_counts"])
        numbers = f"{split['samples']:,}", f"{present:,}", f"{split['imbalance_factor']:,.1f}"
        table.add_row(name, *numbers, f"{split['shards']:,}", filesize.decimal(split["bytes"]))
    results.print(table)
    if manifest.window is not None:
        _say("In images of more than 8 bits, {:g} is black and {:g} is white.".format(*manifest.window))
    if TRAIN in manifest.splits:
        _say(
            "Classes by training images: {many:,} many-shot (over 100), {medium:,} medium (20 to 100), "
            "{few:,} few-shot (under 20).".format(**facts["shot_groups"])
        )
        counts = zip(manifest.classes, manifest.splits[TRAIN].class_counts, strict=True)
        if untrained := [name.id for name, count in counts if count == 0]:
            _say(f"Classes with no training image, which no model can learn: {some(untrained)}.")
    for name, split in manifest.splits.items():
        if split.skipped:
            _say(f"Left out of {name}: {len(split.skipped):,}\n{itemise(split.skipped, _SHOWN)}")


def print_classes(manifest: Manifest) -> None:
    """The largest and the smallest classes, largest first."""
    counts = manifest.splits.get(TRAIN, next(iter(manifest.splits.values()))).class_counts
    ranked = sorted(range(len(counts)), key=lambda position: -counts[position])
    table = _table(["class", "text"], list(manifest.splits))
    table.add_column(no_wrap=True)
    hidden = ranked[_SHOWN:-_SHOWN] if len(ranked) > 3 * _SHOWN else []
    for rank, position in enumerate(ranked):
        if not _SHOWN <= rank < _SHOWN + len(hidden):
            name = manifest.classes[position]
            cells = [f"{split.class_counts[position]:,}" for split in manifest.splits.values()]
            bar = "#" * -(-_BAR_WIDTH * counts[position] // counts[ranked[0]])
            table.add_row(printable(name.id), printable(name.text), *cells, bar)
        elif rank == _SHOWN:
            table.add_row(f"({len(hidden):,} more)")
    results.print(table)


def print_duplicates(found: "Findings") -> None:
    for where, groups, identical in (
        ("under two labels", found.copies.across_labels, found.identical.across_labels),
        ("in two splits", found.copies.across_splits, found.identical.across_splits),
    ):
        exact = set(map(tuple, identical))
        near = [group for group in groups if tuple(group) not in exact]
        _print_copies(f"identical images {where}", identical, " = ")
        if not found.identical_only:
            _print_copies(f"near-copies {where}", near, " ~ ")


def print_remarks(lines: list[str]) -> None:
    for line in "\n".join(lines).splitlines():
        remarks.print(printable(line))


def _print_copies(kind: str, groups: list[list["Copy"]], joint: str) -> None:
    _say(f"{kind.capitalize()}: {len(groups):,}" if groups else f"No {kind}.")
    for group in groups[:_SHOWN]:
        # One of each split and label first, so that a line that is cut still shows what is wrong.
        kinds = {(copy.split, copy.label): copy for copy in reversed(group)}
        shown = sorted(group, key=lambda copy: kinds[copy.split, copy.label] is not copy)[:_SHOWN]
        more = f", and {len(group) - _SHOWN:,} more" if len(group) > _SHOWN else ""
        _say("  " + joint.join(f"{copy.path} ({copy.split}, {copy.label})" for copy in shown) + more)
    if len(groups) > _SHOWN:
        _say(f"  and {len(groups) - _SHOWN:,} more, which --json lists")


def _imbalance(split: Split) -> float:
    return max(split.class_counts) / min(count for count in split.class_counts if count)


def _table(texts: list[str], numbers: list[str]) -> Table:
    columns = [Column(heading, overflow="fold") for heading in texts]
    return Table(*columns, *(Column(heading, justify="right") for heading in numbers), box=box.SIMPLE_HEAD)


def _say(text: str) -> None:
    results.print("\n".join(map(printable, text.split("\n"))), soft_wrap=True)
