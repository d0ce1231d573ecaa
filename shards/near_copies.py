"""Finds images that are copies of one another, though saved at another size, quality or brightness.

An image's fingerprint is its difference hash and a thumbnail. The hash proposes pairs and the thumbnails
decide, since photos on a plain background share hashes without being copies.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import imagehash
import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIDE = 16  # of the grey thumbnail
FINGERPRINT = np.dtype([("hash", "u1", 8), ("grey", "u1", SIDE * SIDE), ("colour", "u1", (16, 3))])

Fingerprints = NDArray[np.void]
Numbers = NDArray[np.intp]
Thumbnails = tuple[Image.Image, Image.Image]

# Saving a photo again moves its thumbnail by this much: grey levels, or a share of its contrast.
_LEVELS, _SHARE = 0.8, 0.05
# Brightening or trimming moves it further, and so does taking another photo of a like thing. So each wider
# distance (between thumbnails of mean 0 and length 1) counts only where few others lie within the second.
_EDITED = ((0.06, 0.12), (0.25, 0.45))
_FEW = (4, 12)  # between these, a fiftieth of the images
_TINT = 8  # the most that the colours of copies differ, in levels
_ORDERS, _NEIGHBOURS = 16, 5  # each image is compared with this many others, in each of this many orders
_CHUNK = 1 << 11  # images at a time, to stay in the processor's cache


def thumbnails(image: Image.Image, box: tuple[float, float, float, float] | None = None) -> Thumbnails:
    """An RGB image's shapes in grey, and its colours more coarsely."""
    grey = image.convert("L").resize((SIDE, SIDE), Image.Resampling.BILINEAR, box, reducing_gap=4)
    return grey, image.resize((32, 32), Image.Resampling.NEAREST, box).reduce(8)


def fingerprint(grey: Image.Image, colour: Image.Image) -> bytes:
    """From an image's upright `thumbnails`."""
    return np.packbits(imagehash.dhash(grey).hash).tobytes() + grey.tobytes() + colour.tobytes()


def clusters(digests: NDArray[np.uint64], fingerprints: Fingerprints | None = None) -> Numbers:
    """A number for each image, which its copies share. With no fingerprints, only identical files do."""
    _, firsts, file = np.unique(digests, return_index=True, return_inverse=True)
    if fingerprints is not None and len(firsts) > 1:
        file = _Search(fingerprints[firsts]).clusters()[file]
    return renumbered(file)


def with_groups(numbers: Numbers, names: Sequence[str]) -> Numbers:
    """Join the clusters that hold images of one named group. An empty name joins nothing."""
    firsts: dict[str, int] = {}
    pairs = [(row, firsts.setdefault(name, row)) for row, name in enumerate(names) if name]
    if not pairs:
        return numbers
    one, other = numbers[np.array(pairs).T]
    return renumbered(_joined(np.arange(numbers.max() + 1), one, other)[numbers])


def renumbered(values: NDArray[Any]) -> Numbers:
    """Number the distinct values from 0, in the order in which they first appear."""
    _, firsts, inverse = np.unique(values, return_index=True, return_inverse=True)
    numbers: Numbers = firsts.argsort().argsort()[inverse]
    return numbers


class _Search:
    """Sorts the images in several orders that put like ones side by side, and compares neighbours.

    Every image meets the same number of others, so the time is linear however the hashes are spread.
    """

    def __init__(self, fingerprints: Fingerprints) -> None:
        self._fingerprints = fingerprints
        self._random = np.random.default_rng(0)
        self._rows = np.arange(len(fingerprints))
        # A random projection keeps distances to within about a tenth, in a quarter of the numbers.
        projection = np.linalg.qr(self._random.normal(size=(SIDE * SIDE, 64)))[0].astype(np.float32)
        self._sketch = np.empty((len(fingerprints), 64), np.float32)
        self._contrast = np.empty(len(fingerprints), np.float32)
        self._bits = np.tile(fingerprints["hash"], 2)  # the hash, then the sketch's cell in a random grid
        offsets = self._random.random(64, np.float32)
        for part in _chunks(len(fingerprints)):
            grey = fingerprints["grey"][part].astype(np.float32)
            grey -= grey.mean(1, keepdims=True)
            self._contrast[part] = _rms(grey)
            sketch = grey @ projection
            self._sketch[part] = sketch / np.maximum(8 * _rms(sketch), 1e-3)[:, None]
            self._bits[part, 8:] = np.packbits(
                np.floor(self._sketch[part] * 24 + offsets).astype(np.int8) & 1, 1
            )

    def clusters(self) -> Numbers:
        same = self._rows
        within = dict.fromkeys([radius for radii in _EDITED for radius in radii], self._rows)
        for _ in range(_ORDERS):
            one, other, distance = self._neighbours(max(within))
            # A thumbnail that is nearly flat has no shape to compare.
            contrast = np.minimum(self._contrast[one], self._contrast[other])
            close = (same[one] != same[other]) & (distance * contrast < 1.5 * _tolerance(contrast))
            same = _joined(same, *self._saved_again(one[close], other[close]))
            for radius, roots in within.items():
                close = (distance < radius) & (contrast > 2) & (roots[one] != roots[other])
                within[radius] = _joined(roots, *self._of_one_colour(one[close], other[close]))
        for radius, surroundings in _EDITED:
            near, around = (_joined(within[r], self._rows, same) for r in (radius, surroundings))
            distinct = same == self._rows
            inside, nearby = (np.bincount(roots, distinct)[roots] for roots in (near, around))
            few = nearby <= min(np.clip(distinct.sum() / 50, *_FEW), distinct.sum() / 3)
            # The frames of a video are many, but stand apart from everything else.
            apart = (inside == nearby) & (inside <= distinct.sum() / 10)
            same = np.where(few | apart, near, same)
        return same

    def _neighbours(self, radius: float) -> tuple[Numbers, Numbers, NDArray[np.float32]]:
        """The pairs within `radius` that are neighbours in a new order, and their distances."""
        # Some of the hash's bits come first. Among images that share those, the thumbnail's cell decides.
        picked = np.concatenate([self._random.permutation(64)[:20], 64 + self._random.permutation(64)[:44]])
        keys = np.empty(len(self._rows), np.uint64)
        for part in _chunks(len(keys)):
            keys[part] = np.packbits(np.unpackbits(self._bits[part]).reshape(-1, 128).take(picked, 1)).view(
                ">u8"
            )
        order = keys.argsort(kind="stable")
        found = []
        for part in _chunks(len(order)):
            rows = order[part.start : part.stop + _NEIGHBOURS]
            sketch = self._sketch.take(rows, 0)
            for step in range(1, _NEIGHBOURS + 1):
                squared = 2 - 2 * np.vecdot(sketch[step:], sketch[:-step])[:_CHUNK]
                close = np.flatnonzero(squared < radius**2)
                found.append((rows[close], rows[close + step], np.sqrt(np.abs(squared[close]))))
        one, other, distance = map(np.concatenate, zip(*found, strict=True))
        return one, other, distance

    def _saved_again(self, one: Numbers, other: Numbers) -> tuple[Numbers, Numbers]:
        """The pairs whose thumbnails differ by no more than saving does, as a whole and in every place."""
        grey, kept = self._fingerprints["grey"], np.empty(len(one), bool)
        tolerance = _tolerance(np.minimum(self._contrast[one], self._contrast[other]))
        for part in _chunks(len(one)):
            gap = grey[one[part]].astype(np.float32) - grey[other[part]]
            # Converters round differently, which shifts every level alike.
            gap -= gap.mean(1, keepdims=True).clip(-1, 1)
            kept[part] = np.maximum(_rms(gap), np.abs(gap).max(1) / 4) < tolerance[part]
        return self._of_one_colour(one[kept], other[kept])

    def _of_one_colour(self, one: Numbers, other: Numbers) -> tuple[Numbers, Numbers]:
        """The pairs that have the same tints, or of which one has none."""
        colour, kept = self._fingerprints["colour"], np.empty(len(one), bool)
        for part in _chunks(len(one)):
            first, second = (
                np.diff(colour[rows[part]].astype(np.float32)).reshape(-1, 32) for rows in (one, other)
            )
            strength = np.minimum(_rms(first), _rms(second))
            kept[part] = (_rms(first - second) < _TINT + strength / 10) | (strength < 0.1)
        return one[kept], other[kept]


def _tolerance(contrast: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.maximum(_SHARE * contrast, np.minimum(_LEVELS, contrast / 4))


def _rms(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    root: NDArray[np.float32] = np.sqrt(np.einsum("ij,ij->i", rows, rows) / rows.shape[1])
    return root


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))


def _joined(roots: Numbers, one: Numbers, other: Numbers) -> Numbers:
    """Add links to connected components, given as each row's lowest fellow.

    SciPy has this, and importing it would take longer than sharding a small dataset does.
    """
    roots = roots.copy()
    while (apart := roots[one] != roots[other]).any():
        one, other = roots[one[apart]], roots[other[apart]]
        np.minimum.at(roots, np.maximum(one, other), np.minimum(one, other))
        while ((above := roots[roots]) != roots).any():
            roots = above
    return roots
