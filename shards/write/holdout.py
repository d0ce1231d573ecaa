"""`--holdout`: a validation split that shares no copy and no group with the train split."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations

import numpy as np

from tdma_scale.errors import DatasetError
from tdma_scale.shards.near_copies import FINGERPRINT, clusters, with_groups
from tdma_scale.shards.sources.samples import Sample, counted, some
from tdma_scale.shards.write.selection import ranking
from tdma_scale.shards.write.surveying import Surveyed

_NAMED = 50  # classes in a remark


def hold_out(
    samples: Sequence[Sample], surveyed: Mapping[Sample, Surveyed], fraction: float, seed: int
) -> tuple[list[Sample], list[Sample], dict[Sample, int]]:
    """The samples to train on, those held out, and each one's group, near-copies included."""
    seen = [surveyed[sample] for sample in samples]
    digests = [one.image.digest for one in seen]
    fingerprints = np.frombuffer(b"".join(one.image.fingerprint for one in seen), FINGERPRINT)
    copies = clusters(np.array(digests, np.uint64), fingerprints)
    groups = with_groups(copies, [sample.group for sample in samples]).tolist()
    held = held_groups(samples, digests, groups, fraction, seed)
    train, val = (
        [sample for sample, group in zip(samples, groups, strict=True) if (group in held) == side]
        for side in (False, True)
    )
    return train, val, dict(zip(samples, groups, strict=True))


def held_groups(
    samples: Sequence[Sample], digests: Sequence[int], groups: Sequence[int], fraction: float, seed: int
) -> set[int]:
    """As nearly `fraction` of each class as whole groups allow, and never all of it."""
    sizes = Counter(sample.label for sample in samples)
    wanted = {label: min(int(size * fraction + 0.5), size - 1) for label, size in sizes.items()}
    rows = defaultdict(list)
    for row, group in enumerate(groups):
        rows[group].append(row)
    rank = ranking(seed, "holdout")

    def turn(group: int) -> tuple[bool, bytes]:
        """One name ranks a group, so that a large one is no likelier. One file many times over goes last."""
        repeated = len(rows[group]) > 1 and len({digests[row] for row in rows[group]}) == 1
        return repeated, rank(min(samples[row] for row in rows[group]))

    def counts(group: int) -> Iterable[tuple[str, int]]:
        labels = [samples[row].label for row in rows[group]]
        return Counter(labels).items() if len(labels) > 1 else [(labels[0], 1)]

    held: set[int] = set()
    taken = dict.fromkeys(sizes, 0)

    def take(group: int) -> None:
        """Unless that would leave a class too little to learn from."""
        if all(taken[label] + n <= max(wanted[label], 2 * sizes[label] // 3) for label, n in counts(group)):
            held.add(group)
            for label, n in counts(group):
                taken[label] += n

    def nearer(label: str, more: int) -> float:
        missing = wanted[label] - taken[label]
        return (abs(missing) - abs(missing - more)) / sizes[label]

    in_turn = sorted(rows, key=turn)
    for group in in_turn:
        if sum(nearer(*count) for count in counts(group)) > 0:
            take(group)
    # A class whose groups are all too large gives its smallest, since it would have no score otherwise.
    if unscored := {label for label in sizes if wanted[label] and not taken[label]}:
        for group in sorted(in_turn, key=lambda group: len(rows[group])):
            if any(label in unscored and not taken[label] for label, _ in counts(group)):
                take(group)
    if not held:
        raise DatasetError(
            f"--holdout {fraction:g} takes no image: the classes are too small, or nearly all of each is "
            "copies of one picture or one group. Give a larger fraction, finer groups, or no --holdout."
        )
    return held


def holdout_remarks(
    train: Sequence[Sample], val: Sequence[Sample], groups: Mapping[Sample, int]
) -> Iterator[str]:
    if sizes := [size for size in Counter(groups.values()).values() if size > 1]:
        yield (
            f"Kept on one side of the holdout: {counted(len(sizes), 'set')} of near-copies or of one group, "
            f"with {sum(sizes):,} images in all and {max(sizes):,} in the largest."
        )
    if unscored := sorted({sample.label for sample in train} - {sample.label for sample in val}):
        more = f", and {len(unscored) - _NAMED:,} more" if len(unscored) > _NAMED else ""
        yield (
            "Classes with no held-out image, whose accuracy will be unknown: "
            f"{', '.join(map(repr, unscored[:_NAMED]))}{more}."
        )


def shared_group_remarks(splits: Mapping[str, Sequence[Sample]]) -> Iterator[str]:
    """On a source's own splits, which are kept as they are."""
    groups = {name: {sample.group for sample in samples} - {""} for name, samples in splits.items()}
    for one, other in combinations(groups, 2):
        if shared := sorted(groups[one] & groups[other]):
            yield (
                f"{one} and {other} share {len(shared):,} groups, which flatters the score: {some(shared)}."
            )
