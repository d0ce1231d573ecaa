"""Running a frozen network over a dataset, shared out among the ranks."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tdma_scale.data.transforms import ImageAugment
from tdma_scale.distributed.processes import Processes
from tdma_scale.errors import Diverged, UserError
from tdma_scale.files import cache_folder
from tdma_scale.inference.cache import Cache
from tdma_scale.inference.deciding import Rules
from tdma_scale.inference.encoding import Numbers, SplitEncoder
from tdma_scale.inference.frozen import FrozenBackbone
from tdma_scale.inference.guard import guard_samples, safe_precision
from tdma_scale.inference.network import HEAD_ROWS, Floats, Network, probabilities
from tdma_scale.model.backbones.from_joined import Joined
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.stored import PRECISIONS, Plan, planned_precision
from tdma_scale.results.predictions import CANDIDATES, Predictions
from tdma_scale.shards.dataset import Dataset
from tdma_scale.shards.workers import usable_cores
from tdma_scale.terminal import progress_bar

BLOCK_ROWS = 32_768  # looked up in the cache together


def finest_plan(members: list[Classifier], joined: Classifier) -> Plan:
    """A joined backbone runs at one precision, which must suit all of its members."""
    precisions = (one.config.plan.precision for one in members if one.config.plan)
    return Plan(max(precisions, key=PRECISIONS.index), joined.backbone_digest())


@dataclass(frozen=True)
class Reader:
    """A dataset as one process reads it. Every rank calls each method."""

    dataset: Dataset
    processes: Processes
    workers: int
    device_batch: int | None = None
    features_dir: Path | None = None  # default: in the cache folder
    precision: str = "auto"  # the recipe's
    # The backbones whose features were asked for, by digest, with the number of images.
    _frozen: dict[str, int] = field(default_factory=dict, init=False, repr=False, compare=False)

    def features(
        self,
        model: Classifier,
        split: str,
        description: str,
        samples: NDArray[np.int64],
        dtype: torch.dtype = torch.float32,
        views: tuple[ImageAugment, int] | None = None,
    ) -> Tensor:
        """The backbone's features of all `samples`, on every rank's host. `views`: an augmentation and seed.

        The model's config gets the precision chosen, so that its head will be given features of that kind.
        """
        if isinstance(model.backbone, Joined) and len(model.backbone.members) > 1:
            # One by one, so that each member's features are kept whatever it is joined with.
            members = [model.with_members([number]) for number in range(len(model.backbone.members))]
            parts = [self.features(member, split, description, samples, dtype, views) for member in members]
            model.config = replace(model.config, plan=finest_plan(members, model))
            return torch.cat(parts, 1)
        backbone, count = self._backbone(model, keep=True), len(samples)
        # A caller may take a split in parts, which must all be encoded alike.
        images = max(count, self.dataset.manifest.split(split).samples)
        precision, fast = "fp32" if self.precision == "fp32" else "auto", self.precision == "fast"
        if fast:
            precision = self.processes.on_main(lambda: self._guarded(model, backbone, split, images))
        compiles = (fast or dtype == torch.float32) and backbone.pays(images)
        network = (backbone.compiled(precision) if compiles else None) or backbone.eager(dtype, images)
        model.config = replace(model.config, plan=Plan(precision, backbone.digest))
        self._frozen[backbone.digest] = images
        encoder = replace(
            self._encoder(model, backbone, network, split, self._cache(model, images)), views=views
        )
        features = torch.zeros(count, model.head.in_features)
        for rows, found in self._own_share(encoder, samples, description):
            features[rows] = torch.from_numpy(found)
        return self._summed(features)

    def evaluate(
        self,
        model: Classifier,
        split: str | None,
        final: bool = False,
        rules: Rules | None = None,
    ) -> tuple[Predictions, float]:
        """The model's answer to each image of a split, and the seconds it took.

        The model's config gets the precision used, for `predict` to use again.
        """
        start = time.perf_counter()
        labels = self._labels_as_the_model_numbers_them(model, split) if split else np.zeros(0, np.int32)
        weight, bias = (part.detach().cpu().numpy() for part in (model.head.weight, model.head.bias))
        bias, sought = (bias, None) if rules is None else (bias + np.array(rules.offsets), rules.sought)
        kept = min(CANDIDATES, len(bias))
        found = torch.zeros(len(labels), 2 * kept + 1)
        for rows, features in self._scored(model, split, np.arange(len(labels)), final):
            for first in range(0, len(rows), HEAD_ROWS):
                part = slice(first, first + HEAD_ROWS)
                own = Predictions.of(labels[rows[part]], probabilities(features[part], weight, bias), sought)
                columns = np.hstack(
                    [np.asarray(own.candidates), np.asarray(own.chances), np.ones((len(own.labels), 1))]
                )
                found[rows[part]] += torch.from_numpy(columns).float()
        candidates, chances, times_seen = (self._summed(found) if split else found).split(kept, 1)
        if not (times_seen == 1).all():
            raise RuntimeError(
                f"Evaluation saw {int(times_seen.sum())} images, not each of {len(labels)} once."
            )
        if not chances.isfinite().all():
            raise Diverged("The model's outputs are NaN: its training diverged. Lower the stage's lr.")
        return Predictions.among(labels, candidates.numpy(), chances.numpy()), time.perf_counter() - start

    def scoring_features(self, model: Classifier, split: str, samples: Numbers) -> Tensor:
        """The features of `samples` as `predict` computes them, on every rank."""
        features = torch.zeros(len(samples), model.head.in_features)
        for rows, found in self._scored(model, split, samples, final=False):
            features[rows] = torch.from_numpy(found)
        return self._summed(features)

    def _scored(
        self, model: Classifier, split: str | None, samples: Numbers, final: bool
    ) -> Iterator[tuple[Numbers, Floats]]:
        """Nothing is cached of a backbone that is neither `final` nor known from `features`."""
        backbone = self._backbone(model, keep=final)
        precision = planned_precision(model.config.plan, backbone.digest, self.precision)
        model.config = replace(model.config, plan=Plan(precision, backbone.digest))
        if split:
            images = max(len(samples), self._frozen.get(backbone.digest, 0))
            cache = self._cache(model, len(samples)) if final or backbone.digest in self._frozen else None
            encoder = self._encoder(model, backbone, backbone.for_scoring(precision, images), split, cache)
            yield from self._own_share(replace(encoder, scoring=True), samples, f"scoring {split}")

    def _own_share(
        self, encoder: SplitEncoder, samples: Numbers, description: str
    ) -> Iterator[tuple[Numbers, Floats]]:
        """This rank's places among `samples`, with their features."""
        own = np.array_split(np.arange(len(samples)), self.processes.world)[self.processes.rank]
        with progress_bar(self.processes.is_main) as bar:
            task = bar.add_task(description, total=len(own))
            for start in range(0, len(own), BLOCK_ROWS):
                rows = own[start : start + BLOCK_ROWS]
                yield rows, encoder.features(samples[rows], rows, lambda done: bar.advance(task, done))

    def _summed(self, values: Tensor) -> Tensor:
        if self.processes.world == 1:
            return values
        self.processes.gather(None)  # waits with no timeout, since one rank may find all of its share kept
        return self.processes.all_reduce_on_host(values)

    def _guarded(self, model: Classifier, backbone: FrozenBackbone, split: str, images: int) -> str:
        if not backbone.pays(images):
            return "auto"
        samples = guard_samples(self.dataset.origins(split).digests)
        cache = self._cache(model, len(samples))

        def features(network: Network) -> Floats:
            return self._encoder(model, backbone, network, split, cache).features(samples, samples, int)

        return safe_precision(backbone, features)

    def _backbone(self, model: Classifier, keep: bool) -> FrozenBackbone:
        processes = self.processes
        return FrozenBackbone(
            model,
            processes.device,
            cores=processes.workers(usable_cores()),
            workers=max(1, processes.workers(self.workers)),
            device_batch=self.device_batch,
            keep=keep,
        )

    def _encoder(
        self, model: Classifier, backbone: FrozenBackbone, network: Network, split: str, cache: Cache | None
    ) -> SplitEncoder:
        device, workers = self.processes.device, self.processes.workers(self.workers)
        return SplitEncoder(self.dataset, split, model, backbone.digest, network, device, workers, cache)

    def _cache(self, model: Classifier, images: int) -> Cache | None:
        """None for features that would evict each other before they were used again."""
        cache = Cache(self.features_dir or cache_folder("features"))
        return cache if 4 * images * model.head.in_features <= cache.size else None

    def _labels_as_the_model_numbers_them(self, model: Classifier, split: str) -> NDArray[np.int32]:
        manifest = self.dataset.manifest
        numbers = {name.id: number for number, name in enumerate(model.config.classes)}
        present = zip(manifest.classes, manifest.split(split).class_counts, strict=True)
        if unknown := [name.id for name, count in present if count and name.id not in numbers]:
            raise UserError(
                f"The model does not know {len(unknown)} of the classes in split {split!r}, such as "
                f"{unknown[:5]}. Classes are matched by id, and the model's begin {list(numbers)[:5]}."
            )
        renumbering = np.array([numbers.get(name.id, -1) for name in manifest.classes], np.int32)
        return renumbering[self.dataset.index(split).label]
