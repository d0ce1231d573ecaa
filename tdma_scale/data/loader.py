"""Batches from a dataset: a stage's training stream, or chosen samples."""

from collections.abc import Generator, Iterator
from contextlib import closing
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from tdma_scale.data.augment.views import Views
from tdma_scale.data.pipeline import Batch, Pipeline, describe
from tdma_scale.data.transforms import ImageAugment, Preprocessing
from tdma_scale.shards.dataset import Dataset
from tdma_scale.shards.sampling.plan import ClassShares, Placement, Rows, SamplePlan

Batches = Generator[Batch, None, None]


class TrainStream:
    """One rank's micro-batches for a whole stage. All have the same even number of rows."""

    def __init__(
        self,
        dataset: Dataset,
        *,
        split: str = "train",
        sampler: ClassShares = None,
        seed: int,
        stage: str,
        epochs: int,
        batch_size: int,
        accumulation: int = 1,
        placement: Placement,
        preprocessing: Preprocessing,
        augment: ImageAugment,
        workers: int,
        device: torch.device | str,
        state: dict[str, Any] | None = None,
        decode_on_device: bool = False,
    ) -> None:
        self._window = dataset.window(split)
        self._labels = dataset.index(split).label
        self._plan = SamplePlan(
            dataset.index(split),
            sampler=sampler,
            seed=seed,
            stage=stage,
            epochs=epochs,
            batch_size=batch_size,
            accumulation=accumulation,
            placement=placement,
            state=state,
        )
        views = Views(preprocessing, augment, seed, stage)
        self._pipeline = Pipeline(
            dataset,
            split,
            preprocessing,
            views,
            workers=workers,
            device=device,
            decode_on_device=decode_on_device,
        )
        self.steps_per_epoch = self._plan.steps_per_epoch
        self.micro_batch_size = self._plan.micro_batch_size

    def batches(self, start_step: int = 0) -> Batches:
        """`accumulation` micro-batches a step, to the end of the stage. Closing it ends the workers."""
        return _batches(self._pipeline, self._plan.rows(start_step, self._window))

    def rows(self, start_step: int = 0) -> Batches:
        """The same without images. It reads no shard, so it follows the local plan whatever the cache."""
        plan, device = self._plan.rows(start_step), self._pipeline.device
        return (describe(rows, self._labels, cast(torch.Tensor, None), device) for rows in plan)

    def state(self) -> dict[str, Any]:
        """What a checkpoint must keep, beside the step. Ask after calling `batches` or `rows`."""
        return self._plan.state()


def read_batches(
    dataset: Dataset,
    split: str,
    samples: NDArray[np.integer[Any]],
    *,
    batch_size: int,
    preprocessing: Preprocessing,
    augment: ImageAugment | None = None,
    seed: int = 0,
    stage: str = "",
    positions: NDArray[np.integer[Any]] | None = None,
    workers: int,
    device: torch.device | str,
) -> Batches:
    """Exactly these samples, in this order: as evaluation sees them, or augmented by their `positions`."""
    views = None if augment is None else Views(preprocessing, augment, seed, stage)
    pipeline = Pipeline(dataset, split, preprocessing, views, workers=workers, device=device)
    keys = np.asarray(np.arange(len(samples)) if positions is None else positions, np.int64)
    return _batches(pipeline, rows_in_order(dataset, split, np.asarray(samples, np.int64), keys, batch_size))


def _batches(pipeline: Pipeline, plan: Iterator[Rows]) -> Batches:
    with closing(pipeline.load(plan)) as loaded:
        for _, batch in loaded:
            yield batch


def rows_in_order(
    dataset: Dataset, split: str, samples: NDArray[np.int64], positions: NDArray[np.int64], batch_size: int
) -> Iterator[Rows]:
    shard_of = dataset.index(split).shard
    shards = shard_of[samples]
    ascending = bool((np.diff(shards) >= 0).all())
    # A shard is worth downloading if a fair part of it is wanted, and it can stay until that is read.
    sizes = np.bincount(shard_of)
    worthwhile = np.flatnonzero(4 * np.bincount(shards, minlength=len(sizes)) > sizes)
    everything = tuple(worthwhile.tolist()) if dataset.window(split) is None else ()
    for start in range(0, len(samples), batch_size):
        part = slice(start, start + batch_size)
        upcoming, awaited = everything, cast(tuple[int, ...], ())
        if ascending:
            first = np.searchsorted(worthwhile, shards[start])
            lasts = shards[part][-1], shards[start : start + 4 * batch_size][-1]
            end, horizon = np.searchsorted(worthwhile, lasts, side="right")
            upcoming = tuple(worthwhile[first : horizon + 2].tolist())
            awaited = upcoming[: end - first]
        yield Rows(samples[part], positions[part], len(samples[part]), upcoming, awaited)
