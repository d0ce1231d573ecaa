"""Our batched TrivialAugmentWide against torchvision's, whose choices are forced."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
from scipy import stats
from torchvision.transforms import v2

from tdma_scale.data.augment.finish import finish
from tdma_scale.data.augment.trivial_augment import OPERATIONS, trivial_augment
from tests.data.cases import noise, raw_views
from tests.images import picture
from tests.kernels.cases import DEVICE

THEIRS = v2.TrivialAugmentWide()
NAMES = list(THEIRS._AUGMENTATION_SPACE)


def published(image, name, step):
    """torchvision's result had it drawn this operation, and this of its magnitudes from -30 to 30."""
    space, signed = THEIRS._AUGMENTATION_SPACE[name]
    magnitudes = space(31, *image.shape[:2])
    if name in ("TranslateX", "TranslateY", "Solarize"):  # thresholds, where float32's 15.999… must be 16
        magnitudes = np.linspace(magnitudes[0].item(), magnitudes[-1].item(), 31).round(9)
    draws = [torch.tensor(NAMES.index(name)), torch.tensor(abs(step))]
    with (
        patch("torch.randint", side_effect=draws),
        patch("torch.rand", return_value=float(step >= 0)),
        patch.dict(THEIRS._AUGMENTATION_SPACE, {name: (lambda *_: magnitudes, signed)}),
    ):
        return THEIRS(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0).numpy()


def images(size):
    dark = np.array(noise(1, (size, size)))
    dark[3:] = 0
    dull = picture(2, (size, size)).point(lambda value: 40 + value // 2)
    return [np.array(noise(0, (size, size))), dark, np.array(dull), np.full_like(dark, 77)]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("size", "steps"), [(45, range(-30, 31)), (32, [-19, 7]), (224, [-30, 11])])
def test_each_operation_is_torchvisions(name, size, steps):
    kinds = images(size)
    cases = [(kinds[kind], step) for step in steps for kind in {0, step % 4}]
    pixels = torch.from_numpy(np.stack([image for image, _ in cases])).to(DEVICE)
    levels = np.array([step / 30 for _, step in cases])
    with torch.autocast(DEVICE, torch.bfloat16):
        varied = trivial_augment(pixels, np.full(len(cases), OPERATIONS.index(name)), levels)
    for ours, (image, step) in zip(varied.cpu().numpy(), cases, strict=True):
        differences = np.abs(ours.astype(int) - published(image, name, step))
        if name in ("ShearX", "ShearY", "Rotate"):  # a source half-way between two pixels may be either
            assert (differences > 0).mean() < 0.025, step
        elif name in ("Brightness", "Color", "Contrast", "Sharpness"):
            assert differences.max() <= 1, step
            assert differences.mean() < 0.1 or image.std() == 0, step
        else:
            assert differences.max() == 0, step


def test_operations_and_magnitudes_are_drawn_evenly():
    operations, levels = raw_views(trivial_augment=1).operations(np.arange(30_000))
    assert sorted(OPERATIONS) == sorted(NAMES)
    assert stats.chisquare(np.bincount(operations, minlength=14)).pvalue > 1e-3
    magnitudes, counts = np.unique(np.abs(levels), return_counts=True)
    np.testing.assert_allclose(magnitudes, np.linspace(0, 1, 31))
    assert stats.chisquare(counts).pvalue > 1e-3
    assert abs(np.sign(levels).mean()) < 0.02
    assert abs(np.corrcoef(operations, levels)[0, 1]) < 0.02
    assert np.array_equal(raw_views(trivial_augment=0.5).operations(np.arange(30_000))[1], levels / 2)


def test_each_image_of_a_batch_gets_its_own_operation():
    views, positions = raw_views(crop="none", flip=False, trivial_augment=1), np.arange(60)
    pixels = np.stack([noise(seed, (32, 32)) for seed in positions])
    varied = finish(torch.from_numpy(pixels), positions, views, flipped=False).permute(0, 2, 3, 1).numpy()
    for image, ours, operation, level in zip(pixels, varied, *views.operations(positions), strict=True):
        assert (
            np.abs(ours - published(image, OPERATIONS[operation], round(30 * level))) > 1.01
        ).mean() < 0.035
