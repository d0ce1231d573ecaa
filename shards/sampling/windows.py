"""Deals an epoch's draws to nodes whose caches hold only a few shards at a time."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Layout:
    nodes: int
    window: int  # shards that a node mixes at a time; 0 for all of them


WHOLE = Layout(nodes=1, window=0)  # every rank can read any sample, so all share one order


@dataclass(frozen=True)
class Share:
    """A node's part of an epoch, from `first_step` of that epoch on."""

    order: NDArray[np.int32]
    first_step: int
    per_step: int
    windows: list[tuple[int, ...]]  # each window's shards
    starts: list[int]  # where in `order` each window begins

    def taken_before(self, step: int) -> int:
        return (step - self.first_step) * self.per_step

    def shards_for(self, first: int, last: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shards of the windows that hold `order[first:last]`, and those of the window after."""
        start, end = bisect_right(self.starts, first) - 1, bisect_right(self.starts, max(first, last - 1))
        following = self.windows[end] if end < len(self.windows) else ()
        return sum(self.windows[start + 1 : end], self.windows[start]), following


def split_step(rows: int, nodes: int) -> list[int]:
    """Where each node's part of a step begins, and the step's end. No pair of rows is parted."""
    pairs = (rows + 1) // 2
    return [min(pairs * node // nodes * 2, rows) for node in range(nodes + 1)]


def deal(
    draws: NDArray[np.int32],
    shard_of: NDArray[np.int32],
    layout: Layout,
    batch_size: int,
    first_step: int,
    random: np.random.Generator,
) -> list[Share]:
    """Give each node a run of the shuffled shards, exactly as long as its steps need.

    Only a shard at the border of two runs is read by two nodes.
    """
    shard_count = int(shard_of[-1]) + 1
    if layout == WHOLE:
        return [Share(draws, first_step, batch_size, [tuple(range(shard_count))], [0])]
    shuffled = random.permutation(shard_count)
    turn = np.argsort(shuffled).astype(np.min_scalar_type(shard_count))[shard_of][draws]
    sorting = np.argsort(turn, kind="stable")
    draws, turn = draws[sorting], turn[sorting]

    full_steps, rest = divmod(len(draws), batch_size)
    full, short = split_step(batch_size, layout.nodes), split_step(rest, layout.nodes)
    shares = []
    for node in range(layout.nodes):
        start, end = (full_steps * full[border] + short[border] for border in (node, node + 1))
        order = draws[start:end].copy()
        # A node with no draws still needs a shard to pad from.
        turns = np.unique(turn[start:end]) if end > start else turn[:1]
        groups = np.array_split(turns, -(-len(turns) // layout.window))
        starts = [int(np.searchsorted(turn[start:end], group[0])) for group in groups]
        for window in np.split(order, starts[1:]):
            random.shuffle(window)
        windows = [tuple(shuffled[group].tolist()) for group in groups]
        shares.append(Share(order, first_step, full[node + 1] - full[node], windows, starts))
    return shares
