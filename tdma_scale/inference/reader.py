"""Running a frozen network over chosen images, shared out among the ranks."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tdma_scale.data.loader import read_batches
from tdma_scale.data.pipeline import Batch
from tdma_scale.data.transforms import ImageAugment, Preprocessing
from tdma_scale.distributed.devices import device_batch
from tdma_scale.distributed.processes import Processes
from tdma_scale.errors import Diverged, UserError
from tdma_scale.inference.kept_features import features_path, read_features, write_features
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.encoding import encode
from tdma_scale.results.metrics import Predictions
from tdma_scale.shards.dataset import Dataset
from tdma_scale.terminal import progress_bar

MOST_ROWS = 256  # larger batches make inference no faster


@dataclass(frozen=True)
class Reader:
    """A dataset as one process reads it."""

    dataset: Dataset
    processes: Processes
    workers: int
    device_batch: int | None = None
    features_dir: Path | None = None
    precision: str = "auto"  # the recipe's

    def most_rows(self, preprocessing: Preprocessing) -> int:
        return device_batch(self.device_batch, preprocessing.image_size, self.processes.device)

    def outputs(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        split: str,
        description: str,
        *,
        dtype: torch.dtype = torch.float32,
        samples: NDArray[np.int64] | None = None,
        views: tuple[ImageAugment, int] | None = None,
    ) -> Iterator[tuple[slice, Batch, Tensor]]:
        """This rank's batches of `samples` (default: all), each with its place among them and its output.

        The batches are the same on any number of ranks. `views` is an augmentation and its seed.
        """
        processes = self.processes
        if samples is None:
            samples = np.arange(self.dataset.manifest.split(split).samples)
        size = min(MOST_ROWS, self.most_rows(preprocessing))
        count = math.ceil(len(samples) / size)
        first, last = (count * rank // processes.world for rank in (processes.rank, processes.rank + 1))
        own = np.arange(len(samples))[first * size : last * size]
        augment, seed = views or (None, 0)
        network.to(processes.device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]
        batches = read_batches(
            self.dataset,
            split,
            samples[own],
            batch_size=size,
            preprocessing=preprocessing,
            augment=augment,
            seed=seed,
            positions=own,
            workers=processes.workers(self.workers),
            device=processes.device,
        )
        with progress_bar(processes.is_main) as bar:
            for number, batch in enumerate(bar.track(batches, last - first, description=description), first):
                with torch.no_grad():
                    output = encode(network, batch.images, dtype)
                yield slice(number * size, number * size + len(output)), batch, output

    def features(
        self,
        model: Classifier,
        split: str,
        description: str,
        samples: NDArray[np.int64],
        dtype: torch.dtype = torch.float32,
        views: tuple[ImageAugment, int] | None = None,
    ) -> Tensor:
        """The backbone's features of all `samples`, on every rank's device."""
        processes, config = self.processes, model.config
        features = torch.zeros(len(samples), model.head.in_features, device=processes.device)
        path = None
        if self.features_dir is not None and processes.is_main:
            shards = [shard.sha256 for shard in self.dataset.manifest.split(split).shards]
            settings = config.architecture, config.preprocessing, shards, dtype, views
            path = features_path(self.features_dir, model.backbone, samples, *settings)
        if processes.on_main(lambda: path is not None and path.exists()):
            return processes.all_reduce(features.copy_(read_features(path)) if path else features)
        for place, _, part in self.outputs(
            model.backbone,
            config.preprocessing,
            split,
            description,
            dtype=dtype,
            samples=samples,
            views=views,
        ):
            features[place] = part
        processes.all_reduce(features)
        processes.on_main(lambda: write_features(path, features) if path else None)
        return features

    def evaluate(self, model: Classifier, split: str | None) -> tuple[Predictions, float]:
        """The model's answer to each image of a split, and the seconds it took."""
        start = time.perf_counter()
        labels = self._labels_as_the_model_numbers_them(model, split) if split else np.zeros(0, np.int32)
        found = torch.zeros(len(labels), 3, device=self.processes.device)
        if split:
            for place, logits in self._logits(model, split, len(labels)):
                confidence, predicted = logits.softmax(1).max(1)
                found[place] += torch.stack([predicted, confidence, torch.ones_like(confidence)], 1)
            found = self.processes.all_reduce_on_host(found)
        predicted, confidence, times_seen = found.cpu().T.contiguous()
        if not (times_seen == 1).all():
            raise RuntimeError(
                f"Evaluation saw {int(times_seen.sum())} images, not each of {len(labels)} once."
            )
        if not confidence.isfinite().all():
            raise Diverged("The model's outputs are NaN: its training diverged. Lower the stage's lr.")
        return Predictions(labels, predicted.int().numpy(), confidence.numpy()), time.perf_counter() - start

    def _logits(self, model: Classifier, split: str, count: int) -> Iterator[tuple[slice, Tensor]]:
        description = f"scoring {split}"
        if self.features_dir is None or model.config.flip_average:
            for place, _, logits in self.outputs(model, model.config.preprocessing, split, description):
                yield place, logits
            return
        features = self.features(model, split, description, np.arange(count))
        head = model.head.to(features.device)
        for start in range(self.processes.rank * MOST_ROWS, count, self.processes.world * MOST_ROWS):
            place = slice(start, start + MOST_ROWS)
            yield place, head(features[place]).detach()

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
