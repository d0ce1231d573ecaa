"""A model's answers to images whose labels are known."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from tdma_scale.files import ordinary_mode

CANDIDATES = 10  # all the probabilities of a million images in 5,000 classes would take 20 GB


@dataclass(frozen=True)
class Predictions:
    """One row per image of a split, in its index's order, with classes in the model's order."""

    labels: NDArray[np.int32]
    predicted: NDArray[np.int32]
    confidence: NDArray[np.float32]
    # The likeliest classes, the true one always among them, and their probabilities. 0.1.0 kept none.
    candidates: NDArray[np.int32] | None = None
    chances: NDArray[np.float32] | None = None
    # In cross-validation: false where the head had seen no image of the class, as for a class's only image.
    fair: NDArray[np.bool_] | None = None

    @classmethod
    def of(
        cls, labels: NDArray[np.int32], chances: NDArray[np.float64], also: int | None = None
    ) -> "Predictions":
        """From the probability of every class. That of `also` is always kept."""
        kept = min(CANDIDATES, chances.shape[1])
        candidates = np.sort(np.argpartition(-chances, kept - 1, 1)[:, :kept], 1)
        order = np.argsort(-np.take_along_axis(chances, candidates, 1), 1, kind="stable")
        candidates = np.take_along_axis(candidates, order, 1)
        for place, wanted in ((-1, labels), (-2, labels if also is None else np.full_like(labels, also))):
            missed = (candidates != wanted[:, None]).all(1)
            if missed.any():  # it takes a place that does not hold the true class
                candidates[missed, np.where(candidates[missed, place] == labels[missed], -1, place)] = wanted[
                    missed
                ]
        return cls.among(labels, candidates, np.take_along_axis(chances, candidates, 1))

    @classmethod
    def among(
        cls, labels: NDArray[np.int32], candidates: NDArray[Any], chances: NDArray[Any]
    ) -> "Predictions":
        candidates, chances = candidates.astype(np.int32), chances.astype(np.float32)
        predicted = candidates[np.arange(len(labels)), chances.argmax(1)]
        return cls(labels.astype(np.int32), predicted, chances.max(1), candidates, chances)

    @classmethod
    def joined(cls, parts: Iterable["Predictions"]) -> "Predictions":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def fair_rows(self) -> NDArray[np.int64]:
        """None at all if they are of one class, since always giving that answer would seem perfect."""
        if self.fair is None:
            return np.arange(len(self.labels))
        return np.flatnonzero(self.fair & (len(np.unique(self.labels[self.fair])) > 1))

    def fair_only(self) -> "Predictions":
        return self.rows(self.fair_rows())

    def rows(self, chosen: NDArray[np.int64]) -> "Predictions":
        return Predictions(*(None if column is None else column[chosen] for column in vars(self).values()))  # type: ignore[arg-type]

    @property
    def right(self) -> NDArray[np.bool_]:
        return np.equal(self.labels, self.predicted)

    def chance_of(self, classes: NDArray[np.int32] | int) -> NDArray[np.float32]:
        """Each row's probability of its entry in `classes`: 0 if that is not among its candidates."""
        assert self.chances is not None
        return np.asarray((self.chances * (self.candidates == np.reshape(classes, (-1, 1)))).sum(1))

    def shifted(self, offsets: NDArray[np.float64]) -> "Predictions":
        """As if `offsets` had been added to the logits. Beyond ten classes, only candidates can win."""
        assert self.candidates is not None
        assert self.chances is not None
        chances = self.chances * np.exp(offsets - offsets.max())[self.candidates]
        chances *= (self.chances.sum(1) / chances.sum(1).clip(min=1e-300))[:, None]
        return self.among(self.labels, self.candidates, chances)

    def save(self, path: Path) -> None:
        columns = {name: np.ascontiguousarray(one) for name, one in vars(self).items() if one is not None}
        with ordinary_mode(path):
            save_file(columns, path, metadata={"format": "tdma_scale.predictions/1"})

    @classmethod
    def load(cls, path: Path) -> "Predictions":
        return cls(**load_file(path))
