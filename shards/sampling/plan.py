"""The sample plan: which sample stands at which position of which step.

It is a pure function of seed, stage and epoch. Ranks take slices of it, and never need to talk.
"""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tdma_scale.errors import UserError
from tdma_scale.shards.format.index import Index
from tdma_scale.shards.sampling.windows import WHOLE, Layout, Share, deal, split_step

# Each class's probability at epoch / epochs. None draws every sample once an epoch.
type ClassShares = Callable[[float], NDArray[np.float64]] | None
STATE_VERSION = 1


@dataclass(frozen=True)
class Placement:
    """Where a process stands among those of a run. The ranks of a node are consecutive."""

    rank: int = 0
    world: int = 1
    node: int = 0
    nodes: int = 1


@dataclass(frozen=True)
class Rows:
    """A batch before its images are read."""

    samples: NDArray[np.int64]
    positions: NDArray[np.int64]
    real: int  # the rows after these are padding
    upcoming: tuple[int, ...] = ()  # shards that a cache should hold now, in the order of need
    awaited: tuple[int, ...] = ()  # those to wait for, rather than fetch these rows on their own


def random_key(*parts: int | str) -> int:
    """A 64-bit key for one purpose, the same in every process."""
    return int.from_bytes(hashlib.sha256("\0".join(map(str, parts)).encode()).digest()[:8])


def uniform(key: int, positions: NDArray[np.int64], count: int) -> NDArray[np.float64]:
    """`count` numbers in [0, 1) for each position, from SplitMix64: they depend on nothing else."""
    counters = positions.astype(np.uint64)[:, None] * np.uint64(count) + np.arange(count, dtype=np.uint64)
    bits = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray((bits ^ (bits >> np.uint64(31))) >> np.uint64(11), np.float64) * 2.0**-53


def draw_epoch(
    labels: NDArray[np.int32], sampler: ClassShares, progress: float, random: np.random.Generator
) -> NDArray[np.int32]:
    """As many draws as there are samples, shuffled.

    A class gets its expected number of draws to within one, and its images take turns.
    """
    if sampler is None:
        draws = np.arange(len(labels), dtype=np.int32)
    else:
        counts = np.bincount(labels)
        shares = np.cumsum(sampler(progress)[: len(counts)])
        ends = np.minimum(shares / shares[-1] * len(labels) + random.random(), len(labels)).astype(np.int64)
        # NumPy sorts 16-bit keys by radix, several times faster.
        by_class = np.argsort(labels.astype(np.min_scalar_type(len(counts))), kind="stable")
        draws = np.empty(len(labels), np.int32)
        classes = zip(np.split(by_class, np.cumsum(counts)[:-1]), np.split(draws, ends[:-1]), strict=True)
        for members, drawn in classes:
            drawn[:] = np.resize(random.permutation(members), len(drawn))
    random.shuffle(draws)
    return draws


class SamplePlan:
    """One rank's rows for every step of a stage."""

    def __init__(
        self,
        index: Index,
        *,
        sampler: ClassShares,
        seed: int,
        stage: str,
        epochs: int,
        batch_size: int,
        accumulation: int,
        placement: Placement,
        state: dict[str, Any] | None = None,
    ) -> None:
        if len(index) == 0:
            raise UserError("The split has no images to train on.")
        if batch_size < 1 or accumulation < 1:
            raise UserError(
                f"Batch size and accumulation must be positive: got {batch_size}, {accumulation}."
            )
        if state is not None and state["version"] > STATE_VERSION:
            raise UserError("The checkpoint is from a newer version of tdma-scale. Upgrade it.")
        self._index, self._sampler, self._seed, self._stage = index, sampler, seed, stage
        self._epochs, self._batch_size, self._accumulation = epochs, batch_size, accumulation
        self._placement = placement
        self.steps_per_epoch = -(-len(index) // batch_size)
        self.micro_batch_size = _even(-(-batch_size // (placement.world * accumulation)))
        shards = np.arange(index.shard[-1] + 2, dtype=index.shard.dtype)
        self._shard_starts = np.searchsorted(index.shard, shards)
        # The step from which each layout was in force: it tells what a half-done epoch has left.
        self._history = [
            (since, Layout(nodes, window)) for since, nodes, window in (state["layouts"] if state else [])
        ]

    def state(self) -> dict[str, Any]:
        layouts = [[since, layout.nodes, layout.window] for since, layout in self._history]
        return {"version": STATE_VERSION, "layouts": layouts}

    def rows(self, start_step: int = 0, window: int | None = None) -> Iterator[Rows]:
        """Micro-batches from `start_step` on. With `window`, a node reads that many shards at a time."""
        layout = WHOLE if window is None else Layout(self._placement.nodes, window)
        if self._placement.world % layout.nodes:
            raise UserError("Streaming through a small cache needs as many processes on every node.")
        history = [(since, earlier) for since, earlier in self._history if since < start_step]
        if not history or history[-1][1] != layout:
            history.append((start_step if history else 0, layout))
        self._history = history
        return self._steps(start_step, history)

    def _steps(self, start_step: int, history: list[tuple[int, Layout]]) -> Iterator[Rows]:
        layout = history[-1][1]
        node = self._placement.node if layout.nodes > 1 else 0
        shares: dict[int, Share] = {}

        def share_of(epoch: int) -> Share:
            if epoch not in shares:
                shares[epoch] = self._deal_epoch(epoch, history)[node]
            return shares[epoch]

        for step in range(start_step, self._epochs * self.steps_per_epoch):
            epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
            shares.pop(epoch - 1, None)
            share = share_of(epoch)
            real = min(self._batch_size, len(self._index) - step_in_epoch * self._batch_size)
            first_slot, end_slot = split_step(real, layout.nodes)[node : node + 2]
            first = share.taken_before(step_in_epoch)
            last = first + end_slot - first_slot
            at_hand, following = share.shards_for(first, last)
            if layout != WHOLE and not following and epoch + 1 < self._epochs:
                following = share_of(epoch + 1).windows[0]
            upcoming = at_hand + following
            awaited = () if layout == WHOLE else at_hand
            rank = self._placement.rank % (self._placement.world // layout.nodes)
            for part in range(self._accumulation):
                yield Rows(
                    *self._micro_batch(step, rank, part, share.order[first:last], first_slot, at_hand),
                    upcoming,
                    awaited,
                )

    def _micro_batch(
        self,
        step: int,
        rank: int,
        part: int,
        drawn: NDArray[np.int32],
        first_slot: int,
        at_hand: tuple[int, ...],
    ) -> tuple[NDArray[np.int64], NDArray[np.int64], int]:
        """Cut a micro-batch from the samples that `rank` shares with its neighbours, and pad it."""
        size, stride = self.micro_batch_size, _even(self._batch_size)
        start = (rank * self._accumulation + part) * size
        samples = drawn[start : start + size].astype(np.int64)
        positions = step * stride + first_slot + start + np.arange(size)
        real = len(samples)
        if real < size:
            # Padding takes positions past the stage's end, except for the partner of an odd row out.
            number = (step * self._placement.world + self._placement.rank) * self._accumulation + part
            spare = self._epochs * self.steps_per_epoch * stride + number * size
            positions[_even(real) :] = spare + np.arange(_even(real), size)
            samples = np.concatenate([samples, self._padding(positions[real:], np.array(at_hand))])
        return samples, positions, real

    def _padding(self, positions: NDArray[np.int64], shards: NDArray[np.int64]) -> NDArray[np.int64]:
        ends = self._shard_starts[shards + 1]
        totals = np.cumsum(ends - self._shard_starts[shards])
        chances = uniform(random_key(self._seed, self._stage, "padding"), positions, 1)[:, 0]
        picks = (chances * totals[-1]).astype(np.int64)
        return np.asarray(picks + (ends - totals)[np.searchsorted(totals, picks, side="right")])

    def _deal_epoch(self, epoch: int, history: list[tuple[int, Layout]]) -> list[Share]:
        """Deal the epoch's draws to the nodes, and what is left of them again at each change of layout."""
        start = epoch * self.steps_per_epoch
        opening = [layout for since, layout in history if since <= start][-1]
        changes = [(since - start, layout) for since, layout in history if since > start]
        random = np.random.default_rng(random_key(self._seed, self._stage, "epoch", epoch))
        draws = draw_epoch(self._index.label, self._sampler, epoch / self._epochs, random)
        shares = deal(draws, self._index.shard, opening, self._batch_size, 0, random)
        for step, layout in changes:
            draws = np.concatenate([share.order[share.taken_before(step) :] for share in shares])
            random.shuffle(draws)
            shares = deal(draws, self._index.shard, layout, self._batch_size, step, random)
        return shares


def _even(number: int) -> int:
    return number + number % 2
