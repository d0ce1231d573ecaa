"""`make_loader`: a dataset's batches for a training loop of one's own."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed

from tdma_scale.data.augment.views import Views
from tdma_scale.data.loader import rows_in_order
from tdma_scale.data.pipeline import Pipeline
from tdma_scale.data.sampler import Sampler
from tdma_scale.data.transforms import IMAGENET_MEAN, IMAGENET_STD, ImageAugment, Preprocessing
from tdma_scale.errors import UserError
from tdma_scale.shards.dataset import Dataset, open_dataset
from tdma_scale.shards.sampling.plan import Placement, Rows, SamplePlan

_ENDLESS = 2**24  # epochs


def make_loader(
    dataset: str | Path | Dataset,
    split: str = "train",
    batch_size: int = 256,
    image_size: int = 224,
    sampler: str | None = None,
    workers: int = 2,
    *,
    seed: int = 0,
    epochs: int | None = None,
    augment: ImageAugment | None = None,
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
    crop_fraction: float | None = None,
    interpolation: str = "bilinear",
    fit: str = "crop",
    device: torch.device | str = "cpu",
) -> "Loader":
    """Batches of (images, labels), normalised and ready for a model. Each pass over it is a new epoch.

    The train split is shuffled, with a random resized crop and a flip. Another split comes in order, made
    square by `fit`: "crop", "squash" or "pad". Under `torch.distributed` each rank gets its own part, in
    batches of `batch_size`. `epochs` is needed by the progressive sampler only.
    """
    if batch_size < 1:
        raise UserError(f"batch_size must be at least 1, not {batch_size}.")
    if sampler == "progressive" and not epochs:
        raise UserError("The progressive sampler moves with the epoch. Pass epochs, the number you will run.")
    opened = dataset if isinstance(dataset, Dataset) else open_dataset(dataset)
    if crop_fraction is None:
        crop_fraction = opened.manifest.split(split).crop_fraction(image_size, Preprocessing.crop_fraction)
    preprocessing = Preprocessing(
        image_size, tuple(mean), tuple(std), crop_fraction, interpolation, fit, opened.manifest.window
    )
    if split == "train":
        sampler, augment = sampler or "instance", augment or ImageAugment()
    views = Views(preprocessing, augment, seed, split) if augment else None
    pipeline = Pipeline(opened, split, preprocessing, views, workers=workers, device=device)
    return Loader(opened, split, pipeline, batch_size, sampler, seed, epochs or _ENDLESS)


class Loader:
    def __init__(
        self,
        dataset: Dataset,
        split: str,
        pipeline: Pipeline,
        batch_size: int,
        sampler: str | None,
        seed: int,
        epochs: int,
    ) -> None:
        self.classes = dataset.manifest.classes
        self.class_names = [name.text for name in self.classes]
        self.class_counts = dataset.manifest.split(split).class_counts
        self.batch_size = batch_size
        self._dataset, self._split, self._pipeline, self._epochs = dataset, split, pipeline, epochs
        self._epoch = 0
        joined = distributed.is_available() and distributed.is_initialized()
        self._rank, self._world = (distributed.get_rank(), distributed.get_world_size()) if joined else (0, 1)
        self._plan = None
        if sampler is not None:
            self._plan = SamplePlan(
                dataset.index(split),
                sampler=Sampler(sampler, self.class_counts).shares(),
                seed=seed,
                stage=split,
                epochs=epochs,
                batch_size=batch_size * self._world,
                accumulation=1,
                placement=Placement(),
            )

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass, as when resuming."""
        self._epoch = epoch

    def __len__(self) -> int:
        return (
            self._plan.steps_per_epoch if self._plan else math.ceil(len(self._own_part()) / self.batch_size)
        )

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        if self._plan is None:
            samples = np.asarray(self._own_part())
            positions = samples + self._epoch * sum(self.class_counts)
            plan = rows_in_order(self._dataset, self._split, samples, positions, self.batch_size)
        elif self._epoch >= self._epochs:
            raise UserError(f"This loader was made for {self._epochs} epochs, and they are over.")
        else:
            steps = self._plan.rows(self._epoch * len(self), self._dataset.window(self._split))
            plan = map(self._own_rows, islice(steps, len(self)))
        self._epoch += 1
        with closing(self._pipeline.load(plan)) as loaded:
            for _, batch in loaded:
                yield batch.images, batch.labels

    def _own_part(self) -> range:
        count = sum(self.class_counts)
        return range(count * self._rank // self._world, count * (self._rank + 1) // self._world)

    def _own_rows(self, rows: Rows) -> Rows:
        """Padding is kept only so far as to give every rank a row, since DDP needs equal numbers of steps."""
        own = slice(self._rank, max(rows.real, self._world), self._world)
        samples = rows.samples[own]
        return replace(rows, samples=samples, positions=rows.positions[own], real=len(samples))
