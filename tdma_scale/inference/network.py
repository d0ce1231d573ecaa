"""What every way of running a frozen backbone offers. Nothing here imports PyTorch."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import TYPE_CHECKING, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from tdma_scale.data.preprocessing import Pixels

if TYPE_CHECKING:
    from torch import Tensor

HEAD_ROWS = 256  # that go through the head together
Item = TypeVar("Item")
Floats = NDArray[np.float32]
Load = Callable[[Item], Pixels | None]


class Network(Protocol):
    """Images to features, in order. `flip` averages each image's features with its mirror image's."""

    name: str  # Two networks of one name and the same weights give the same features.

    def encode(self, items: Iterable[Item], load: Load[Item], flip: bool) -> Iterator[tuple[Item, Floats]]:
        """`load` is called in several threads. An item for which it gives None is left out."""

    def encode_batches(self, batches: Iterable["Tensor"], flip: bool) -> Iterator[Floats]:
        """The same for images that are already normalised."""


def in_order[Item, Result](
    work: Callable[[Item], Result | None], items: Iterable[Item], threads: int, ahead: int = 0
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, unless that is None. Only a few are begun before they are wanted."""
    pool = ThreadPoolExecutor(threads, "tdma-encode")
    try:
        jobs = ((item, pool.submit(work, item)) for item in items)
        begun = deque(islice(jobs, ahead + 2 * threads))
        while begun:
            item, job = begun.popleft()
            begun.extend(islice(jobs, 1))
            if (result := job.result()) is not None:
                yield item, result
    finally:
        pool.shutdown(cancel_futures=True)


def probabilities(features: Floats, weight: Floats, bias: NDArray[np.floating]) -> NDArray[np.float64]:
    """The head's softmax. In double precision, so that no label depends on how many rows there are."""
    logits = features.astype(np.float64) @ weight.T + bias
    with np.errstate(invalid="ignore"):  # the caller reports a diverged model
        chances: NDArray[np.float64] = np.exp(logits - logits.max(1, keepdims=True))
    chances /= chances.sum(1, keepdims=True)
    return chances
