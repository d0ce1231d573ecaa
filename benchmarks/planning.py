"""Planning an epoch of 10 million samples in 10,000 classes, on a synthetic index."""

import tracemalloc
from collections.abc import Iterator
from dataclasses import astuple

import numpy as np

from benchmarks.harness import OURS, Row, arguments, report, side_by_side
from tdma_scale.data.sampler import Sampler
from tdma_scale.shards.format.index import Index
from tdma_scale.shards.sampling.plan import Placement, SamplePlan


def synthetic_index(samples: int, classes: int) -> Index:
    sizes = np.arange(1, classes + 1) ** -0.7
    labels = np.random.default_rng(0).choice(classes, samples, p=sizes / sizes.sum()).astype(np.int32)
    places = np.arange(samples)
    return Index((places // 1000).astype(np.int32), places, labels, places, labels.view(np.uint32), labels)


def measure(index: Index, sampler: str, window: int | None) -> Row:
    shares = Sampler(sampler, np.bincount(index.label).tolist()).shares()

    def first_batch() -> object:
        place = Placement(rank=9, world=256, node=1, nodes=32)
        options = {"seed": 0, "stage": "", "epochs": 2, "batch_size": 4096, "accumulation": 1}
        return next(SamplePlan(index, sampler=shares, placement=place, **options).rows(0, window))

    work = f"an epoch of {len(index):,} samples, {sampler}, {'streamed' if window else 'local'}"
    row = Row(work, side_by_side({OURS: first_batch}, repeats=3, warmup=0))
    tracemalloc.start()
    first_batch()
    row.notes["peak bytes a sample while planning, in each process"] = tracemalloc.get_traced_memory()[
        1
    ] / len(index)
    tracemalloc.stop()
    row.notes["index bytes a sample, on each node"] = sum(column.itemsize for column in astuple(index))
    return row


def rows(quick: bool) -> Iterator[Row]:
    index = synthetic_index(*((100_000, 100) if quick else (10_000_000, 10_000)))
    for sampler, window in (("instance", None), ("class_balanced", None), ("class_balanced", 16)):
        yield measure(index, sampler, window)


if __name__ == "__main__":
    chosen = arguments(__doc__).parse_args()
    report(rows(chosen.quick), chosen)
