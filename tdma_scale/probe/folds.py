"""Which images are held out together, and which are kept when a class is made rare on purpose."""

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]
FOLDS = 5


def deal_folds(labels: Numbers, groups: Numbers, random: np.random.Generator) -> Numbers:
    """Each image's fold. A group stays whole, and a class's groups are dealt out in turn, largest first."""
    _, first, places, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    order = np.lexsort((random.random(len(first)), -sizes, labels[first]))
    return np.asarray(order.argsort() % FOLDS)[places]


def at_most(rows: Numbers, labels: Numbers, most: Numbers | int, random: np.random.Generator) -> Numbers:
    """A random choice of `rows`, with no more than `most` of each class, in the order of their classes."""
    shuffled = random.permutation(rows)
    ordered = shuffled[labels[shuffled].argsort(kind="stable")]
    ranks = np.arange(len(ordered)) - labels[ordered].searchsorted(labels[ordered])
    return ordered[ranks < (most if isinstance(most, int) else most[labels[ordered]])]


def even_sample(rows: Numbers, labels: Numbers, size: int, random: np.random.Generator) -> Numbers:
    """About `size` of `rows`, and at least one of each class. Only the commoner classes lose any."""
    counts = np.sort(np.bincount(labels[rows]))
    shares = (size - counts.cumsum() + counts) // np.arange(len(counts), 0, -1)
    return at_most(rows, labels, max(1, int(shares.max())), random)
