import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tdma_scale.data.sampler import Sampler
from tdma_scale.shards.format.index import Index
from tdma_scale.shards.sampling.plan import Placement, SamplePlan, draw_epoch

SAMPLERS = ("instance", "class_balanced", "square_root", "progressive")
quick = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def index(counts, shards=1):
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(counts)), counts)).astype(np.int32)
    shard = (np.arange(len(labels)) * min(shards, len(labels)) // len(labels)).astype(np.int32)
    return Index(shard, *[labels] * 5)


def steps(
    rows, batch, world=1, accumulation=1, nodes=1, window=None, start=0, state=None, sampler="instance"
):
    """Each step's {position: sample} over all ranks, and the plan's state."""
    ranks, shares = [], Sampler(sampler, np.bincount(rows.label).tolist()).shares()
    for rank in range(world):
        place = Placement(rank, world, rank * nodes // world, nodes)
        options = {"batch_size": batch, "accumulation": accumulation, "placement": place, "state": state}
        plan = SamplePlan(rows, sampler=shares, seed=1, stage="s", epochs=2, **options)
        ranks.append(list(plan.rows(start, window)))
        assert {len(part.samples) for part in ranks[-1]} == {plan.micro_batch_size}
    found = [{} for _ in range(start, 2 * plan.steps_per_epoch)]
    for parts in ranks:
        assert len(parts) == len(found) * accumulation
        for number, part in enumerate(parts):
            found[number // accumulation] |= dict(
                zip(part.positions[: part.real], part.samples, strict=False)
            )
    return found, plan.state()


def assert_exact_epochs(found, count):
    half = len(found) // 2
    for epoch in (found[:half], found[half:]):
        assert sorted(sample for step in epoch for sample in step.values()) == list(range(count))


@quick
@given(
    st.integers(1, 90), st.integers(1, 40), st.integers(1, 5), st.integers(1, 3), st.sampled_from(SAMPLERS)
)
def test_the_plan_does_not_depend_on_ranks_or_accumulation(count, batch, world, accumulation, sampler):
    rows = index([count, count // 3, 1], shards=3)
    alone, _ = steps(rows, batch, sampler=sampler)
    assert steps(rows, batch, world, accumulation, sampler=sampler)[0] == alone
    assert steps(rows, batch, world, start=1, sampler=sampler)[0] == alone[1:]
    if sampler == "instance":
        assert_exact_epochs(alone, len(rows))


@quick
@given(
    st.integers(30, 200),
    st.integers(2, 24),
    st.integers(1, 3),
    st.integers(1, 3),
    st.integers(1, 4),
    st.data(),
)
def test_streamed_epochs_stay_exact_when_the_nodes_change_midway(count, batch, before, after, window, data):
    rows = index([count], shards=11)
    first, state = steps(rows, batch, 2 * before, nodes=before, window=window)
    assert_exact_epochs(first, count)
    stop = data.draw(st.integers(1, len(first) - 1))
    rest, _ = steps(
        rows, batch, after, nodes=after, window=data.draw(st.sampled_from([None, 2])), start=stop, state=state
    )
    assert_exact_epochs(first[:stop] + rest, count)


@pytest.mark.parametrize(
    ("sampler", "wanted"),
    [
        ("instance", [0.9, 0.1, 0]),
        ("class_balanced", [0.5, 0.5, 0]),
        ("square_root", [0.75, 0.25, 0]),
        ("progressive", [0.8, 0.2, 0]),
    ],
)
def test_samplers_follow_their_definitions(sampler, wanted):
    assert Sampler(sampler, [900, 100, 0]).probabilities(0.25) == pytest.approx(wanted)
    labels = index([900, 100]).label
    draws = draw_epoch(labels, Sampler(sampler, [900, 100, 0]).shares(), 0.25, np.random.default_rng(0))
    assert np.bincount(labels[draws]) == pytest.approx(1000 * np.array(wanted[:2]), abs=1)
    assert np.ptp(np.bincount(draws, minlength=1000)[labels == 1]) <= 1  # a class's images take turns


def test_epochs_differ():
    found, _ = steps(index([50]), 50)
    assert list(found[0].values()) != list(found[1].values())
