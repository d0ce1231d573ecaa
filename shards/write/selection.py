"""Seeded choices among samples: their order, and a long-tailed subset."""

import hashlib
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.samples import Sample


def shuffled(samples: Iterable[Sample], seed: int, purpose: str) -> list[Sample]:
    return sorted(samples, key=ranking(seed, purpose))


def ranking(seed: int, purpose: str) -> Callable[[Sample], bytes]:
    """By a hash of each name, which no library version and no other file can change."""
    salt = f"{purpose}/{seed}/"

    def rank(sample: Sample) -> bytes:
        name = unicodedata.normalize("NFC", salt + sample.origin)
        return hashlib.blake2b(name.encode("utf-8", "surrogateescape"), digest_size=8).digest()

    return rank


def long_tail_counts(largest: int, classes: int, factor: float) -> list[int]:
    """int(largest · factor^(−k/(classes−1))) for each k, in the arithmetic of the published benchmarks."""
    if factor > largest:
        raise DatasetError(
            f"--imbalance-factor {factor:g} would leave the rarest class empty, since the largest has "
            f"{largest:,} images. Use at most {largest}."
        )
    return [max(1, int(largest * (1 / factor) ** (k / (classes - 1)))) for k in range(classes)]


def thin(samples: Sequence[Sample], class_ids: Sequence[str], factor: float, seed: int) -> list[Sample]:
    """Keep a long tail. The k-th largest class is class k, so a tail that is already there is deepened."""
    by_class = grouped_by_class(shuffled(samples, seed, "thin"))
    ranked = sorted((name for name in class_ids if name in by_class), key=lambda name: -len(by_class[name]))
    if len(ranked) < 2:
        raise DatasetError("--imbalance-factor needs training images of at least two classes.")
    counts = long_tail_counts(len(by_class[ranked[0]]), len(ranked), factor)
    rarest = ranked[-1]
    if len(by_class[rarest]) < counts[-1]:
        present = counts[0] / len(by_class[rarest])
        raise DatasetError(
            f"The images already have an imbalance factor of {present:.4g} ({ranked[0]!r} over {rarest!r}), "
            f"and thinning cannot lower it to {factor:g}. Give a higher --imbalance-factor, or none."
        )
    return [sample for name, count in zip(ranked, counts, strict=True) for sample in by_class[name][:count]]


def grouped_by_class(samples: Iterable[Sample]) -> dict[str, list[Sample]]:
    by_class = defaultdict(list)
    for sample in samples:
        by_class[sample.label].append(sample)
    return dict(by_class)
