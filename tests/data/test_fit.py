"""`fit` and `window` mean the same on every route from a dataset to a batch."""

import io
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from PIL import Image

from tdma_scale import make_loader
from tdma_scale.data.augment.views import Views
from tdma_scale.data.loader import rows_in_order
from tdma_scale.data.pipeline import Pipeline
from tdma_scale.data.preprocessing import FITS, Preprocessing, model_pixels
from tdma_scale.data.transforms import ImageAugment
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.images import open_upright_rgb
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import encoded, picture, write
from tests.kernels.cases import DEVICE

COUNT = 6
SHAPES = {"thumbnails": [(45, 15)], "photos": [(81, 27), (23, 77), (20, 9)]}


def sharded(folder, files):
    for number, data in enumerate(files):
        write(folder / "source" / "ab"[number % 2] / f"{number}.png", data)
    shard_dataset(folder / "source", folder / "dataset", workers=1)
    return open_dataset(folder / "dataset")


@pytest.fixture(scope="module", params=SHAPES)
def dataset(request, tmp_path_factory):
    shapes = SHAPES[request.param] * COUNT
    files = [encoded(picture(n, shapes[n]), "JPEG" if n % 2 else "PNG") for n in range(COUNT)]
    return sharded(tmp_path_factory.mktemp("fit"), files)


def as_pixels(images, preprocessing):
    values = images.permute(0, 2, 3, 1).cpu().numpy() * preprocessing.std + preprocessing.mean
    return np.rint(255 * values)


def loaded(dataset, preprocessing, views=None, **options):
    pipeline = Pipeline(dataset, "train", preprocessing, views, workers=2, device=DEVICE, **options)
    plan = rows_in_order(dataset, "train", np.arange(COUNT), np.arange(COUNT), 4)
    return np.concatenate([as_pixels(batch.images, preprocessing) for _, batch in pipeline.load(plan)])


def predicted(dataset, preprocessing):
    return np.stack([model_pixels(dataset.read("train", n), preprocessing) for n in range(COUNT)])


@pytest.mark.parametrize("size", [21, 70])
@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_evaluation_sees_exactly_what_predict_does(dataset, fit, size):
    preprocessing = Preprocessing(size, fit=fit, interpolation="bicubic")
    assert np.array_equal(loaded(dataset, preprocessing), predicted(dataset, preprocessing))


@pytest.mark.parametrize("crop", ["none", "padded"])
@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_training_starts_from_what_evaluation_sees(dataset, fit, crop):
    preprocessing = Preprocessing(21, fit=fit)
    views = Views(preprocessing, ImageAugment(crop, padding=0), 0, "s")
    wanted, flips = predicted(dataset, preprocessing), views.flips(np.arange(COUNT))
    assert 0 < flips.sum() < COUNT
    wanted[flips] = wanted[flips, :, ::-1]
    assert np.array_equal(loaded(dataset, preprocessing, views), wanted)
    # The device resizes in floats.
    differences = np.abs(loaded(dataset, preprocessing, views, decode_on_device=True) - wanted)
    assert differences.max() <= 1


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_a_resized_crop_is_a_box_fitted_as_the_whole_would_be(dataset, fit, on_device):
    preprocessing = Preprocessing(120, fit=fit)
    views = Views(preprocessing, ImageAugment(min_area=0.3, flip=False), 0, "s")
    for number, ours in enumerate(loaded(dataset, preprocessing, views, decode_on_device=on_device)):
        image = open_upright_rgb(dataset.read("train", number))
        top, left, height, width = views.boxes(np.array([number]), np.array([image.size[::-1]]))[0].tolist()
        wanted = model_pixels(image.crop((left, top, left + width, top + height)), preprocessing)
        assert np.abs(ours - wanted).mean() < 1.5


@pytest.mark.parametrize("shape", [(100, 300), (900, 50), (1, 7)])
def test_resized_crops_of_a_long_picture_reach_both_ends(shape):
    views = Views(Preprocessing(32, fit="squash"), ImageAugment(min_area=0.5), 0, "s")
    corner, sides = np.hsplit(views.boxes(np.arange(500), np.array([shape] * 500)), 2)
    assert corner.min(0).tolist() == [0, 0]
    assert (corner + sides).max(0).tolist() == list(shape)
    assert sides.prod(1).min() >= 0.49 * np.prod(shape)


def test_make_loader_takes_fit(dataset):
    preprocessing = Preprocessing(21, fit="pad")
    loader = make_loader(dataset, image_size=21, fit="pad", augment=ImageAugment("none", flip=False))
    ours = as_pixels(next(iter(loader))[0], preprocessing).astype(np.uint8)
    assert {image.tobytes() for image in ours} == {one.tobytes() for one in predicted(dataset, preprocessing)}


@pytest.mark.parametrize("side", [20, 80])
def test_every_route_sees_deep_images_through_the_window(side, tmp_path):
    values = 400 + 100 * np.arange(COUNT, dtype=np.uint16)
    dataset = sharded(tmp_path, [encoded(Image.fromarray(np.full((side, side), value))) for value in values])
    stored = np.array(
        [Image.open(io.BytesIO(dataset.read("train", n))).getpixel((0, 0)) for n in range(COUNT)]
    )
    for fit, crop, window in product(FITS, [None, "none", "resized"], [(400, 910), (0, 1020)]):
        preprocessing = Preprocessing(16, fit=fit, window=window)
        views = crop and Views(preprocessing, ImageAugment(crop), 0, "s")
        wanted = 255 * (stored - window[0]) / (window[1] - window[0])
        for on_device in (False, True):
            assert np.array_equal(
                loaded(dataset, preprocessing, views, decode_on_device=on_device)[:, 8, 8, 0], wanted
            )
    dataset.manifest = replace(dataset.manifest, window=(400, 910))
    images, _ = next(iter(make_loader(dataset, image_size=16)))
    assert sorted(as_pixels(images, Preprocessing(16))[:, 8, 8, 0]) == [0, 50, 100, 150, 200, 250]
