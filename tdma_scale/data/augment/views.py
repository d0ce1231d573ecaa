"""The random choices of image augmentation, each a pure function of seed, stage and position."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tdma_scale.data.augment.trivial_augment import MAGNITUDES, OPERATIONS
from tdma_scale.data.transforms import ImageAugment, Preprocessing
from tdma_scale.shards.sampling.plan import random_key, uniform

Positions = NDArray[np.int64]
MAX_ASPECT = 4 / 3
CROP_TRIES = 10


@dataclass(frozen=True)
class Views:
    preprocessing: Preprocessing
    augment: ImageAugment
    seed: int
    stage: str

    @property
    def whole(self) -> bool:
        """Whether each view starts from the whole picture, exactly as evaluation sees it."""
        return self.preprocessing.fit != "crop" and self.augment.crop != "resized"

    def layout(self, height: int, width: int) -> tuple[int, int, int, int]:
        """As `Preprocessing.layout`, for a box. That is cut no further: it fills the square or is padded."""
        size = self.preprocessing.image_size
        return (
            self.preprocessing.layout(height, width)
            if self.preprocessing.fit == "pad"
            else (size, size, 0, 0)
        )

    def boxes(self, positions: Positions, shapes: NDArray[np.int64]) -> NDArray[np.int64]:
        """Top, left, height and width of each crop, for images whose heights and widths are `shapes`."""
        if self.whole:
            return np.concatenate([np.zeros_like(shapes), shapes], 1)
        if self.augment.crop != "resized":
            side = np.rint(shapes.min(1, keepdims=True) * self.preprocessing.crop_fraction).astype(np.int64)
            sides = np.maximum(side, 1).repeat(2, 1)
            return np.concatenate([(shapes - sides) // 2, sides], 1)
        if self.preprocessing.fit == "crop":
            return self._resized_boxes(positions, shapes)
        # Drawn as on a square, since no box of nearly equal sides is much of a long picture.
        squares = shapes.max(1, keepdims=True).repeat(2, 1)
        corner, sides = np.hsplit(self._resized_boxes(positions, squares), 2)
        start, end = corner * shapes // squares, -(-(corner + sides) * shapes // squares)
        return np.concatenate([start, end - start], 1)

    def _resized_boxes(self, positions: Positions, shapes: NDArray[np.int64]) -> NDArray[np.int64]:
        # The Inception crop: the first of ten tries that fits, else the centre at the nearest aspect allowed.
        chances = self._uniform("crop", positions, 2 * CROP_TRIES + 2)
        least = self.augment.min_area
        area = shapes.prod(1, keepdims=True) * (least + (1 - least) * chances[:, :CROP_TRIES])
        aspect = np.exp((2 * chances[:, CROP_TRIES:-2] - 1) * math.log(MAX_ASPECT))
        tries = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], 2))).astype(np.int64)
        fits = ((tries > 0) & (tries <= shapes[:, None])).all(2)
        found = fits.any(1, keepdims=True)
        central = np.minimum(shapes, np.rint(shapes[:, ::-1] * MAX_ASPECT).astype(np.int64))
        sides = np.where(found, tries[np.arange(len(tries)), fits.argmax(1)], central)
        corner = np.where(found, chances[:, -2:] * (shapes - sides + 1), (shapes - sides) // 2)
        return np.concatenate([corner.astype(np.int64), sides], 1)

    def flips(self, positions: Positions) -> NDArray[np.bool_]:
        return self._uniform("flip", positions, 1)[:, 0] < (0.5 if self.augment.flip else 0)

    def shifts(self, positions: Positions) -> NDArray[np.int64]:
        """How far down and right a padded crop lies from the image."""
        padding = self.augment.padding if self.augment.crop == "padded" else 0
        return (self._uniform("shift", positions, 2) * (2 * padding + 1)).astype(np.int64) - padding

    def angles(self, positions: Positions) -> NDArray[np.float64]:
        """In radians, counter-clockwise."""
        return (2 * self._uniform("rotation", positions, 1)[:, 0] - 1) * math.radians(self.augment.rotation)

    def operations(self, positions: Positions) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """One of TrivialAugment's operations for each image, and its signed level."""
        which, level = self._uniform("operation", positions, 2).T
        level = np.trunc((2 * level - 1) * MAGNITUDES) / (MAGNITUDES - 1)
        return (which * len(OPERATIONS)).astype(np.int64), level.clip(-1, 1) * self.augment.trivial_augment

    def jitters(self, positions: Positions) -> NDArray[np.float64]:
        """Factors for brightness, contrast and saturation."""
        least, most = max(1 - self.augment.color_jitter, 0), 1 + self.augment.color_jitter
        return least + (most - least) * self._uniform("jitter", positions, 3)

    def jitter_orders(self, positions: Positions) -> NDArray[np.int64]:
        """Which of the three is applied first, second and third."""
        return self._uniform("jitter order", positions, 3).argsort(1)

    def cutouts(self, positions: Positions) -> NDArray[np.int64]:
        """Each square's top and left. Its centre is anywhere in the image, so it may hang over the edge."""
        centres = (self._uniform("cutout", positions, 2) * self.preprocessing.image_size).astype(np.int64)
        return centres - self.augment.cutout // 2

    def _uniform(self, purpose: str, positions: Positions, count: int) -> NDArray[np.float64]:
        return uniform(random_key(self.seed, self.stage, purpose), positions, count)
