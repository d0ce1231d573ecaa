"""Choosing the quickest precision that leaves the user's own images as they are."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tdma_scale.inference.frozen import FrozenBackbone
from tdma_scale.inference.network import Floats, Network
from tdma_scale.model.stored import QUANTIZED
from tdma_scale.terminal import remarks

IMAGES = 16
MOST_ERROR = 0.2


def guard_samples(digests: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Distinct images, chosen by their content: new labels or shards leave the choice as it was."""
    return np.sort(np.unique(digests, return_index=True)[1][:IMAGES])


def relative_error(found: Floats, exact: Floats) -> float:
    """How far features moved, as a share of how far they lie from their mean."""
    spread = exact.var(0, ddof=1).sum() if len(exact) > 1 else 0
    return float(np.sqrt(np.square(found - exact).sum(1).mean() / spread)) if spread else np.inf


def safe_precision(backbone: FrozenBackbone, features: Callable[[Network], Floats]) -> str:
    """`features` gives a network's features of the guard's images."""
    reference = backbone.compiled("fp32")
    if reference is None or backbone.compiled(QUANTIZED[0]) is None:
        return "auto"
    exact = features(reference)
    for precision in QUANTIZED:
        network = backbone.compiled(precision)
        if network is not None and relative_error(features(network), exact) <= MOST_ERROR:
            return precision
    remarks.print("int8 would change this backbone's features of your images, so it runs in fp32.")
    return "auto"
