"""What a stage's steps are fed: images, or features that a frozen backbone has computed once."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tdma_scale.data.loader import Batches, TrainStream
from tdma_scale.data.pipeline import SMALL_SIDE, Batch
from tdma_scale.data.sampler import Sampler
from tdma_scale.data.transforms import ImageAugment
from tdma_scale.distributed.devices import gpu_memory
from tdma_scale.distributed.processes import Processes
from tdma_scale.engine.step.schedule import Schedule
from tdma_scale.model.encoding import batch_norms, encode
from tdma_scale.recipe.loading import stage_images
from tdma_scale.recipe.schema import Recipe
from tdma_scale.shards.format.manifest import Split

# A quarter of the training set within these bounds, so that it stays a small part of the stage.
FEWEST_NORM_IMAGES, MOST_NORM_IMAGES = 512, 2048
MOST_CACHED_BYTES = 8 * 2**30
GPU_SHARE = 0.25  # features that would take more of a GPU stay on the host
STEPS_PLANNED_TOGETHER = 32


def image_augment(recipe: Recipe, name: str, train: Split) -> ImageAugment:
    images = asdict(stage_images(recipe, name))
    if images["crop"] == "auto":
        images["crop"] = "padded" if train.fits(min(SMALL_SIDE, recipe.data.image_size)) else "resized"
    return ImageAugment(**images)


def views_by_class(sampler: Sampler, schedule: Schedule, varied: bool) -> NDArray[np.int64]:
    """How many views to cache of each image of each class: more for rare ones, but no more than are drawn."""
    counts = sampler.class_counts
    if not varied:
        return np.ones(len(counts), np.int64)
    wanted = schedule.stage.views_per_class or sum(counts) / np.count_nonzero(counts)
    drawn = schedule.steps * schedule.batch_size * sampler.probabilities(1.0)
    views = np.rint(np.minimum(wanted, drawn) / np.maximum(counts, 1))
    return np.asarray(np.maximum(1, views), np.int64)


@torch.no_grad()
def reestimate_batch_norm(
    backbone: nn.Module,
    stream: TrainStream,
    schedule: Schedule,
    images: int,
    processes: Processes,
    dtype: torch.dtype,
) -> dict[str, Tensor]:
    """The statistics that BatchNorm would drift to while the stage's sampler fed it."""
    norms = [norm for norm in batch_norms(backbone) if norm.track_running_stats]
    if not norms:
        return {}
    backbone.to(processes.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None  # a plain mean over the batches
    wanted = min(max(images // 4, FEWEST_NORM_IMAGES), MOST_NORM_IMAGES)
    steps = min(schedule.steps, math.ceil(wanted / schedule.batch_size))
    # A progressive sampler would end the stage balanced.
    with closing(stream.batches(schedule.steps - steps)) as batches:
        for batch in islice(batches, steps * schedule.accumulation):
            encode(backbone, batch.images, dtype)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.eval().momentum = momentum
        for statistic in (norm.running_mean, norm.running_var):
            assert statistic is not None
            processes.all_reduce(statistic).div_(processes.world)
    own = {id(buffer) for norm in norms for buffer in norm.buffers(recurse=False)}
    return {
        name: buffer.to("cpu", copy=True) for name, buffer in backbone.named_buffers() if id(buffer) in own
    }


class FeatureCache:
    """Features of every training image, on every rank, with several views of the rarer ones."""

    def __init__(
        self, features: Tensor, labels: Tensor, views: NDArray[np.int64], device: torch.device
    ) -> None:
        """`features` and `labels` have a row for each view, and `views` counts each image's."""
        fits = device.type != "cpu" and features.nbytes <= GPU_SHARE * gpu_memory(device)
        self.features, self.labels, self._device = features.to(device if fits else "cpu"), labels, device
        self._views = torch.from_numpy(views).to(self.features.device)
        self._first = self._views.cumsum(0) - self._views

    def centre_and_spread(self) -> tuple[Tensor, float]:
        """The mean feature, and the root mean square distance from it."""
        variance, mean = torch.var_mean(self.features, 0, correction=0)
        return mean.cpu(), float(variance.sum().sqrt()) or 1.0

    def fill(self, rows: Iterator[Batch]) -> Batches:
        # Planning many steps in a row is quicker than between products, which empty the caches.
        while block := list(islice(rows, STEPS_PLANNED_TOGETHER)):
            samples = torch.stack([batch.samples for batch in block]).to(self._views.device)
            views = (
                torch.stack([batch.positions for batch in block]).to(samples.device) % self._views[samples]
            )
            for batch, places in zip(block, self._first[samples] + views, strict=True):
                yield replace(batch, images=self.features.index_select(0, places).to(self._device))
