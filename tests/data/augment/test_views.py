"""The random choices are distributed as their published forms' are."""

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision import transforms

from tests.data.cases import raw_views

POSITIONS = np.arange(6000)


def assert_even(values, wanted):
    found, counts = np.unique(values, return_counts=True, axis=0)
    assert found.tolist() == wanted
    assert stats.chisquare(counts).pvalue > 1e-3


def assert_uniform(values, low, high):
    assert stats.kstest(values, stats.uniform(low, high - low).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("shape", "min_area"), [((120, 200), 0.08), ((9, 8), 0.3), ((200, 50), 0.2), ((300, 300), 0.7)]
)
def test_resized_crops(shape, min_area):
    ours = raw_views(min_area=min_area).boxes(POSITIONS, np.array([shape] * len(POSITIONS)))
    torch.manual_seed(0)
    draw, image = transforms.RandomResizedCrop.get_params, torch.empty(3, *shape)
    theirs = np.array([draw(image, (min_area, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    with_shape = [
        np.column_stack([box, box[:, 2] / box[:, 3], box[:, 2] * box[:, 3]]) for box in (ours, theirs)
    ]
    assert min(stats.ks_2samp(*with_shape, method="asymp").pvalue) > 1e-3
    assert ours[:, 2:].prod(1).max() == pytest.approx(theirs[:, 2:].prod(1).max(), rel=0.02)


@pytest.mark.parametrize("shape", [(200, 31), (31, 200)])
def test_where_no_resized_crop_fits_it_is_torchvisions_central_one(shape):
    theirs = transforms.RandomResizedCrop.get_params(torch.empty(3, *shape), (0.9, 1), (3 / 4, 4 / 3))
    assert raw_views(min_area=0.9).boxes(np.arange(1), np.array([shape])).tolist() == [list(theirs)]


def test_flips_and_shifts():
    assert_even(raw_views().flips(POSITIONS), [False, True])
    assert not raw_views(flip=False).flips(POSITIONS).any()
    every = [[down, right] for down in range(-2, 3) for right in range(-2, 3)]
    assert_even(raw_views(crop="padded", padding=2).shifts(POSITIONS), every)
    assert not raw_views(crop="none").shifts(POSITIONS).any()


def test_angles():
    assert_uniform(np.degrees(raw_views(rotation=15).angles(POSITIONS)), -15, 15)


@pytest.mark.parametrize("share", [0.4, 1.5])
def test_jitter(share):
    views = raw_views(color_jitter=share)
    assert_uniform(views.jitters(POSITIONS).ravel(), *transforms.ColorJitter(share).brightness)
    assert_even(views.jitter_orders(POSITIONS)[:, :2], [[0, 1], [0, 2], [1, 0], [1, 2], [2, 0], [2, 1]])


def test_a_cutouts_centre_is_anywhere():
    assert_even(raw_views(8, cutout=4).cutouts(POSITIONS) + 2, [[y, x] for y in range(8) for x in range(8)])


def test_the_choices_are_independent():
    views = raw_views(crop="padded", rotation=9, trivial_augment=1, color_jitter=0.4, cutout=4)
    kinds = views.flips, views.shifts, views.angles, views.jitters, views.cutouts
    columns = [*(kind(POSITIONS) for kind in kinds), *views.operations(POSITIONS)]
    columns += [
        views.jitter_orders(POSITIONS)[:, 0],
        raw_views().boxes(POSITIONS, np.full((6000, 2), 99))[:, 2],
    ]
    correlations = np.corrcoef(np.column_stack(columns).T)
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.05
