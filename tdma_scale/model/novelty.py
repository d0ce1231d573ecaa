"""How unlike the training images a feature is. Nothing here imports PyTorch."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tdma_scale.errors import UserError
from tdma_scale.files import ordinary_mode
from tdma_scale.model.stored import NOVELTY, RESTORE

Floats = NDArray[np.float32]
TINY = 1e-12


@dataclass(frozen=True)
class Known:
    """What the known classes look like. Its size follows the classes, and not the images."""

    centre: Floats  # of the features' first columns, which are all that is used
    axes: Floats  # [width, rank]: taking x @ axes @ axes.T from x evens out the variation within classes
    means: Floats  # [classes with images, width], evened out
    weights: Floats  # of the logarithm of the squared distance, and of the cosine
    offsets: Floats  # which give each class's own images the same strangeness on average
    reference: Floats  # the strangeness of held-out images, sorted

    def evened(self, features: Floats) -> NDArray[np.float64]:
        centred = features[:, : len(self.centre)].astype(np.float64) - self.centre
        return np.asarray(centred - centred @ self.axes @ self.axes.T)

    def measures(self, features: Floats) -> NDArray[np.float64]:
        """[rows, classes, 2]: the two things that `weights` weigh."""
        points, own = self.evened(features), np.square(self.means).sum(1, dtype=np.float64)
        products, lengths = points @ self.means.T, np.square(points).sum(1, keepdims=True)
        distances = np.log((lengths - 2 * products + own).clip(min=TINY))
        return np.stack([distances, products / np.sqrt((lengths * own).clip(min=TINY))], 2)

    def novelty(self, features: Floats) -> NDArray[np.float64]:
        """The share of known images that look more familiar."""
        strangeness = (self.measures(features) @ self.weights + self.offsets).min(1)
        return np.asarray(self.reference.searchsorted(strangeness) / len(self.reference))

    def save(self, folder: Path) -> None:
        arrays = {name: np.ascontiguousarray(array, np.float32) for name, array in vars(self).items()}
        with ordinary_mode(folder / NOVELTY):
            save_file(arrays, folder / NOVELTY, metadata={"format": "tdma_scale.novelty/1"})

    @classmethod
    def load(cls, folder: Path) -> "Known | None":
        """None for a model that has none, as those of 0.1.0."""
        path = folder.expanduser() / NOVELTY
        try:
            return cls(**load_file(path)) if path.exists() else None
        except (SafetensorError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}). {RESTORE}") from error
