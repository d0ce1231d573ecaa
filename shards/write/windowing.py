"""Chooses the dataset's window: which values of its deep images are black and white.

There is one for the dataset and none for each image, since brightness may be what tells classes apart.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tdma_scale.shards.deep_images import Window, deep_pixels, is_deep
from tdma_scale.shards.format.manifest import Manifest
from tdma_scale.shards.images import UnreadableImage, opened, quiet_decoders
from tdma_scale.shards.sources.samples import Sample
from tdma_scale.shards.workers import Workers
from tdma_scale.shards.write.checking import Rendering, WindowNeeded
from tdma_scale.shards.write.selection import grouped_by_class, shuffled

_FEWEST, _MOST = 64, 512  # images that are measured; between these, an eighth of all
_JOBS = 16
_BLOCKS = 96  # of 3 × 3 pixels, measured along each side of an image
_SAMPLED = 128  # single pixels, likewise
_FAR = 4  # times the range of the other values
_SATURATED = [2**bits - 1 for bits in (10, 12, 14, 15)]


class _Extent(NamedTuple):
    """The values of one image."""

    low: float
    high: float
    lowest: float  # faulty pixels included
    highest: float
    floats: bool


def with_window[Result](
    attempt: Callable[[Rendering], Result],
    short_side: int | None,
    dataset: Manifest,
    splits: Callable[[], Iterable[Sequence[Sample]]],
    workers: Workers,
    remark: Callable[[str], None],
) -> tuple[Result, Rendering]:
    """Run `attempt`. If it meets a deep image and the dataset has no window, choose one and start again.

    The window comes from the first of `splits` that has deep images.
    """
    rendering = Rendering(short_side, dataset.window, ask_for_window=dataset.window is None)
    with suppress(WindowNeeded):
        return attempt(rendering), rendering
    rendering = replace(rendering, ask_for_window=False)
    if not dataset.window_open:
        remark(
            "This dataset has no window, so images of more than 8 bits keep their top 8, as in its other "
            "splits. If they look dark or flat, shard all the splits into a new folder."
        )
    elif measured := next(filter(None, (_measure(samples, workers) for samples in splits())), None):
        rendering = replace(rendering, window=_window(measured))
        if rendering.window is None:
            remark("No one window fits both the floats, read from 0 to 1, and the integers, to 65,535.")
    return attempt(rendering), rendering


def _measure(samples: Sequence[Sample], workers: Workers) -> list[_Extent | None]:
    """The extents of some deep images, and None for each other image that was met on the way."""
    by_class = grouped_by_class(shuffled(samples, 0, "window"))
    # The classes take turns, so that a rare one is seen, which may be the brightest.
    in_turns = [sample for sample in chain(*zip_longest(*by_class.values())) if sample is not None]
    wanted = min(max(_FEWEST, len(samples) // 8, len(by_class)), _MOST)
    jobs = [in_turns[first::_JOBS] for first in range(_JOBS)]
    work = partial(_extents, wanted=-(-wanted // _JOBS))
    found = list(chain(*workers.run(work, jobs, [1] * _JOBS, "Choosing a window")))
    return found if any(found) else []


@quiet_decoders()
def _extents(samples: Sequence[Sample], wanted: int) -> list[_Extent | None]:
    found: list[_Extent | None] = []
    for sample in samples:
        with suppress(UnreadableImage), opened(sample.read()) as image:  # Sharding will report it.
            if not is_deep(image):
                found.append(None)
            elif extent := _extent(deep_pixels(image).values):
                found.append(extent)
                wanted -= 1
        if not wanted:
            break
    return found


def _extent(pixels: NDArray[Any]) -> _Extent | None:
    """The range of an image's values, without hot, dead and missing pixels."""
    medians = pixels
    for axis, side in enumerate(pixels.shape[:2]):
        if side >= 3:
            # A faulty pixel is outvoted by its neighbours, where a small bright object is not.
            starts = np.linspace(0, side - 3, min(side // 3, _BLOCKS)).astype(int)
            one, two, three = (medians.take(starts + step, axis) for step in range(3))
            medians = np.maximum(np.minimum(one, two), np.minimum(np.maximum(one, two), three))
    values = pixels[:: -(-pixels.shape[0] // _SAMPLED), :: -(-pixels.shape[1] // _SAMPLED)]
    values = np.concatenate([values.ravel(), medians.ravel()], dtype=np.float64)
    values = values[np.isfinite(values)]
    medians = medians[np.isfinite(medians)].astype(np.float64)
    levels = np.unique(medians if len(medians) else values)
    if not len(levels):
        return None
    low, high = _without_fillers(levels)
    values_near = values[(values >= low - (high - low) / 2) & (values <= high + (high - low) / 2)]
    low, high = values_near.min(), values_near.max()
    if levels[0] < low:
        low -= (high - low) / 8  # Padding will be black, and the darkest of the picture should not.
    return _Extent(low, high, values.min(), values.max(), pixels.dtype.kind == "f")


def _without_fillers(levels: NDArray[np.float64]) -> tuple[float, float]:
    """The range of sorted, distinct levels, less a lone one far out that pads or marks the picture."""
    low, high = levels[0], levels[-1]
    if len(levels) > 4:
        far = _FAR * (levels[-2] - levels[1])
        if low <= 0 and levels[1] - low > far:
            low = levels[1]
        if (high >= 65535 or high in _SATURATED) and high - levels[-2] > far:
            high = levels[-2]
    return low, high


def _window(measured: Sequence[_Extent | None]) -> Window | None:
    extents = [extent for extent in measured if extent is not None]
    lows, highs, lowest, highest, floats = np.array(extents).T
    # A stray image may not take nearly all the contrast from the others.
    usual = np.quantile(lows, 0.05, method="higher"), np.quantile(highs, 0.95, method="lower")
    far = 2 * _FAR * (usual[1] - usual[0]) if usual[1] > usual[0] else np.inf
    black, white = lows[lows >= usual[0] - far].min(), highs[highs <= usual[1] + far].max()
    if black >= white:  # specks on a flat ground
        black, white = lowest.min(), highest.max()

    unit_floats = (floats == 1) & (lowest >= 0) & (highest <= 1)
    if unit_floats.any() and not floats.all() and (unit_floats == floats).all() and lowest.min() >= 0:
        return None
    # Images that use their type's usual scale keep it, and look as they do in a viewer. So do a few of
    # them among 8-bit images.
    full = 1 if floats.all() else 65535
    fills = white - black > 0.55 * full or (2 * len(extents) < len(measured) and white > full / 4)
    if black >= 0 and white <= full and (fills or black == white):
        return 0.0, float(full)
    return float(black), float(white if white > black else black + max(1, abs(black)))
