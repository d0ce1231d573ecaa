"""What a stage's steps are fed: images, or features that a frozen backbone has computed once."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from tdma_scale.data.loader import Batches, TrainStream
from tdma_scale.data.pipeline import Batch
from tdma_scale.engine.context import Context
from tdma_scale.engine.step.schedule import Schedule, derive_seed
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.encoding import batch_norms, encode
from tdma_scale.shards.sampling.plan import class_probabilities

# A quarter of the training set within these bounds, so that it stays a small part of the stage.
FEWEST_NORM_IMAGES, MOST_NORM_IMAGES = 512, 2048
MOST_CACHED_BYTES = 8 * 2**30
STEPS_PLANNED_TOGETHER = 32


def open_stream(
    context: Context, name: str, model: Classifier, schedule: Schedule, state: dict[str, object] | None = None
) -> TrainStream:
    return TrainStream(
        context.reader.dataset,
        sampler=schedule.stage.sampler,
        seed=context.recipe.seed,
        stage=name,
        epochs=schedule.epochs,
        batch_size=schedule.batch_size,
        accumulation=schedule.accumulation,
        placement=context.processes.placement,
        preprocessing=model.config.preprocessing,
        augment=context.image_augments[name],
        workers=context.processes.workers(context.recipe.data.workers),
        device=context.processes.device,
        state=state,
        decode_on_device=context.recipe.data.decode == "device",
    )


def views_by_class(context: Context, name: str, schedule: Schedule) -> NDArray[np.int64]:
    """How many views to cache of each image of each class: more for rare ones, but no more than are drawn."""
    counts = context.train_counts
    if not context.image_augments[name].varies:
        return np.ones(len(counts), np.int64)
    images = np.maximum(counts, 1)
    wanted = schedule.stage.views_per_class or sum(counts) / np.count_nonzero(counts)
    drawn = schedule.steps * schedule.batch_size * class_probabilities(counts, schedule.stage.sampler, 1.0)
    views: NDArray[np.int64] = np.maximum(1, np.rint(np.minimum(wanted, drawn) / images)).astype(np.int64)
    return views


def caches_features(context: Context, name: str, model: Classifier, schedule: Schedule) -> bool:
    stage, counts = schedule.stage, context.train_counts
    if not stage.can_cache_features:
        return False
    return (
        int(views_by_class(context, name, schedule) @ counts) * model.head.in_features * 4
        <= MOST_CACHED_BYTES
    )


@torch.no_grad()
def reestimate_batch_norm(context: Context, name: str, model: Classifier, schedule: Schedule) -> None:
    """Give BatchNorm the statistics that it would drift to while the stage's sampler fed it."""
    norms = [norm for norm in batch_norms(model.backbone) if norm.track_running_stats]
    if not norms:
        return
    processes = context.processes
    model.to(processes.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train().reset_running_stats()
        norm.momentum = None  # a plain mean over the batches
    images = min(max(sum(context.train_counts) // 4, FEWEST_NORM_IMAGES), MOST_NORM_IMAGES)
    steps = min(schedule.steps, math.ceil(images / schedule.batch_size))
    # A progressive sampler would end the stage balanced.
    with closing(open_stream(context, name, model, schedule).batches(schedule.steps - steps)) as batches:
        for batch in islice(batches, steps * schedule.accumulation):
            encode(model.backbone, batch.images, context.dtype)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
        for statistic in (norm.running_mean, norm.running_var):
            assert statistic is not None
            processes.all_reduce(statistic).div_(processes.world)


class FeatureCache:
    """Features of every training image on every rank's device, with several views of the rarer ones."""

    def __init__(self, context: Context, name: str, model: Classifier, schedule: Schedule) -> None:
        reader, device = context.reader, context.processes.device
        views = views_by_class(context, name, schedule)[reader.dataset.index("train").label]
        samples = np.repeat(np.arange(len(views)), views)
        augment, seed = context.image_augments[name], derive_seed(context.recipe.seed, "views")
        varied = (augment, seed) if augment.varies else None
        self.features = reader.features(model, "train", f"{name}: features", samples, context.dtype, varied)
        self.labels = torch.from_numpy(reader.dataset.index("train").label[samples]).long()
        self._views = torch.from_numpy(views).to(device)
        self._first = self._views.cumsum(0) - self._views

    def centre_and_spread(self) -> tuple[torch.Tensor, float]:
        """The mean feature, and the root mean square distance from it."""
        variance, mean = torch.var_mean(self.features, 0, correction=0)
        return mean.cpu(), float(variance.sum().sqrt()) or 1.0

    def fill(self, rows: Iterator[Batch]) -> Batches:
        # Planning many steps in a row is quicker than between products, which empty the caches.
        while block := list(islice(rows, STEPS_PLANNED_TOGETHER)):
            samples = torch.stack([batch.samples for batch in block])
            views = torch.stack([batch.positions for batch in block]) % self._views[samples]
            for batch, places in zip(block, self._first[samples] + views, strict=True):
                yield replace(batch, images=self.features.index_select(0, places))
