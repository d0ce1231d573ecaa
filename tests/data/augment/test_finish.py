"""Each operation on a batch against torchvision's or Pillow's on one image, given the same choices."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from tdma_scale.data.augment.finish import eval_crops, finish, training_crops
from tdma_scale.data.preprocessing import IMAGENET_MEAN, IMAGENET_STD, Preprocessing, model_pixels
from tests.data.cases import MID_TONES, noise, pillow_views, raw_views
from tests.images import encoded, picture
from tests.kernels.cases import DEVICE

POSITIONS = np.arange(24)
PIXELS = torch.from_numpy(np.stack([noise(seed, (32, 32)) for seed in POSITIONS]))
IMAGES = PIXELS.permute(0, 3, 1, 2)


def finished(views, pixels=PIXELS, flipped=False):
    with torch.autocast(DEVICE, torch.bfloat16):
        return finish(pixels.to(DEVICE), POSITIONS, views, flipped=flipped).cpu()


def test_a_padded_crop_and_a_flip():
    views = raw_views(crop="padded", padding=3)
    choices = zip(IMAGES, views.shifts(POSITIONS).tolist(), views.flips(POSITIONS), strict=True)
    for ours, unflipped, (image, (down, right), flip) in zip(
        finished(views), finished(views, flipped=True), choices, strict=True
    ):
        wanted = functional.crop(functional.pad(image, 3), 3 + down, 3 + right, 32, 32).float()
        torch.testing.assert_close(unflipped, wanted)
        torch.testing.assert_close(ours, functional.horizontal_flip(wanted) if flip else wanted)


def test_rotation():
    views = raw_views(crop="none", flip=False, rotation=40)
    for ours, image, angle in zip(finished(views), IMAGES, np.degrees(views.angles(POSITIONS)), strict=True):
        assert ((ours - functional.rotate(image, float(angle))).abs() > 0.01).float().mean() < 0.002


def test_colour_jitter_clips_after_each_change_in_its_own_order():
    views = raw_views(crop="none", flip=False, color_jitter=0.8)
    pixels = torch.from_numpy(np.stack([picture(seed, (32, 32)) for seed in POSITIONS]))
    choices = zip(views.jitters(POSITIONS).tolist(), views.jitter_orders(POSITIONS), strict=True)
    for ours, image, (factors, order) in zip(finished(views, pixels), pixels, choices, strict=True):
        names = ("brightness_factor", "contrast_factor", "saturation_factor", "hue_factor")
        drawn = dict(zip(names, [*factors, None], strict=True), fn_idx=order)
        wanted = 255 * v2.ColorJitter().transform(image.permute(2, 0, 1) / 255, drawn)
        torch.testing.assert_close(ours, wanted, atol=0.1, rtol=0)


@pytest.mark.parametrize("side", [8, 5])
def test_cutout_blanks_a_square_after_normalising(side):
    views = replace(raw_views(crop="none", flip=False, cutout=side), preprocessing=Preprocessing(32))
    wanted = functional.normalize(IMAGES / 255, IMAGENET_MEAN, IMAGENET_STD)
    for image, (top, left) in zip(wanted, views.cutouts(POSITIONS), strict=True):
        image[:, max(top, 0) : top + side, max(left, 0) : left + side] = 0
    torch.testing.assert_close(finished(views), wanted)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [9, 32])
def test_batched_crops_of_thumbnails_are_pillows(size, interpolation):
    images, views = (
        [noise(seed, (24, 20), MID_TONES) for seed in POSITIONS],
        raw_views(size, interpolation, flip=False),
    )
    pixels, preprocessing = (
        torch.from_numpy(np.stack(images)),
        replace(views.preprocessing, crop_fraction=0.8),
    )
    wanted = pillow_views(list(map(encoded, images)), views)
    assert np.abs(training_crops(pixels, POSITIONS, views).numpy() - wanted).max() <= 2
    wanted = np.stack([model_pixels(image, preprocessing) for image in images]).astype(int)
    assert np.abs(eval_crops(pixels, preprocessing).numpy() - wanted).max() <= 2
