"""The features of a split's images: from the cache where they are kept, and otherwise from a network."""

import hashlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass

import numpy as np
import PIL
import torch
from numpy.typing import NDArray

from tdma_scale.data.budget import runs_within
from tdma_scale.data.loader import read_batches, rows_in_order
from tdma_scale.data.pipeline import SMALL_SIDE
from tdma_scale.data.preprocessing import model_pixels
from tdma_scale.data.transforms import ImageAugment
from tdma_scale.inference.cache import Cache, cache_key
from tdma_scale.inference.eager import EagerNetwork
from tdma_scale.inference.kept_features import KeptFeatures
from tdma_scale.inference.network import Floats, Network
from tdma_scale.model.classifier import Classifier
from tdma_scale.shards.dataset import Dataset

VERSION = 1  # part of the key: raise it when the same inputs would give other features
ROWS_READ, BYTES_READ = 64, 16 << 20  # at a time
Numbers = NDArray[np.int64]


@dataclass(frozen=True)
class SplitEncoder:
    dataset: Dataset
    split: str
    model: Classifier
    digest: str  # of its backbone
    network: Network
    device: torch.device
    workers: int
    cache: Cache | None
    views: tuple[ImageAugment, int] | None = None  # an augmentation and its seed
    scoring: bool = False  # see each image exactly as `predict` does, flips included

    def features(self, samples: Numbers, positions: Numbers, advance: Callable[[int], object]) -> Floats:
        """A row for each sample. Its view, if any, is drawn by its position."""
        features = np.empty((len(samples), self.model.head.in_features), np.float32)
        if self.cache is None:
            for row, found in enumerate(self._encoded(samples, positions)):
                features[row] = found
                advance(1)
            return features
        keys = self._image_keys(samples, positions)
        with KeptFeatures(self.cache, self._network_key()) as kept:
            missing = kept.fill(features, keys)
            advance(len(samples) - len(missing))
            for row, found in zip(missing, self._encoded(samples[missing], positions[missing]), strict=True):
                features[row] = found
                kept.add(keys[row], found)
                advance(1)
        return features

    @property
    def _flip(self) -> bool:
        return self.scoring and self.model.config.flip_average

    def _encoded(self, samples: Numbers, positions: Numbers) -> Iterator[Floats]:
        if not len(samples):
            return
        network, preprocessing = self.network, self.model.config.preprocessing
        if self._decodes_as_predict_does():
            with closing(self._files(samples)) as files:
                for _, row in network.encode(
                    files, lambda data: model_pixels(data, preprocessing), self._flip
                ):
                    yield row
            return
        augment, seed = self.views or (None, 0)
        batches = read_batches(
            self.dataset,
            self.split,
            samples,
            batch_size=network.rows if isinstance(network, EagerNetwork) else ROWS_READ,
            preprocessing=preprocessing,
            augment=augment,
            seed=seed,
            positions=positions,
            workers=self.workers,
            device=self.device,
        )
        with closing(batches):
            yield from network.encode_batches((batch.images for batch in batches), self._flip)

    def _decodes_as_predict_does(self) -> bool:
        """The training loader resizes thumbnails in batches, and normalises, with its own rounding.

        int8 makes much of the least difference, and so can a resized thumbnail that lies between classes.
        """
        if not isinstance(self.network, EagerNetwork):
            return self.views is None
        stored, preprocessing = self.dataset.manifest.split(self.split), self.model.config.preprocessing
        if not (self.scoring and stored.fits(SMALL_SIDE) and stored.image_shape):
            return False
        return preprocessing.layout(*stored.image_shape)[:2] != tuple(stored.image_shape)

    def _files(self, samples: Numbers) -> Generator[bytes, None, None]:
        sizes = self.dataset.index(self.split).size
        with closing(self.dataset.reader(self.split)) as reader:
            for rows in rows_in_order(self.dataset, self.split, samples, samples, ROWS_READ):
                reader.prefetch(rows.upcoming)
                for part in runs_within(sizes[rows.samples].tolist(), BYTES_READ):
                    yield from reader.read(rows.samples[part], rows.awaited)

    def _image_keys(self, samples: Numbers, positions: Numbers) -> list[bytes]:
        # The index's digests will not do: they have 64 bits, and nothing checks them against the images.
        distinct, places = np.unique(samples, return_inverse=True)
        with closing(self._files(distinct)) as files:
            digests = [hashlib.sha256(data).digest() for data in files]
        keys = [digests[place] for place in places]
        if self.views is None:
            return keys
        return [hashlib.sha256(key + b"%d" % at).digest() for key, at in zip(keys, positions, strict=True)]

    def _network_key(self) -> str:
        config, stored = self.model.config, self.dataset.manifest.split(self.split)
        layers = asdict(config.architecture) | {"pretrained_from": None}
        return cache_key(
            VERSION,
            PIL.__version__,
            layers,
            self.digest,
            config.preprocessing,
            self.network.name,
            self.views,
            self._flip,
            self._decodes_as_predict_does() or [stored.fits(SMALL_SIDE)],  # which resizes the image
        )
