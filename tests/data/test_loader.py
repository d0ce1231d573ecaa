import threading

import numpy as np
import psutil
import pytest
import torch
from PIL import Image, ImageEnhance, ImageOps
from scipy import stats
from torchvision import transforms

from tdma_scale import make_loader
from tdma_scale.data.augment.finish import finish, training_crops
from tdma_scale.data.augment.trivial_augment import trivial_augment
from tdma_scale.data.augment.views import Views
from tdma_scale.data.decode import crop_views
from tdma_scale.data.device_decode import crop_views_on_device, prepare
from tdma_scale.data.transforms import IMAGENET_MEAN, IMAGENET_STD, ImageAugment, Preprocessing
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.images import open_upright_rgb
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders, encoded, ordinary_files, picture
from tests.kernels.cases import DEVICE

RAW = Preprocessing(32, (0, 0, 0), (1 / 255,) * 3, 1.0)  # leaves values from 0 to 255


@pytest.fixture(scope="module", params=[(90, 70), (32, 32)], ids=["photos", "thumbnails"])
def dataset(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loader")
    class_folders(folder / "source/train", {"ant": 40, "bee": 9, "cat": 4}, size=request.param)
    class_folders(folder / "source/test", {"ant": 3, "cat": 4}, 100, size=request.param)
    shard_dataset(folder / "source", folder / "dataset", shard_size=60_000, workers=1)
    return folder / "dataset"


def epoch(loader):
    return [torch.cat(column) for column in zip(*loader, strict=True)]


def test_each_pass_is_a_new_exact_epoch(dataset):
    loader = make_loader(dataset, batch_size=7, image_size=24)
    assert [len(labels) for _, labels in loader] == [7] * 7 + [4]
    assert len(loader) == 8
    (second, labels), (third, _) = epoch(loader), epoch(loader)
    assert (second.shape, second.dtype, labels.dtype) == ((53, 3, 24, 24), torch.float32, torch.int64)
    assert labels.bincount().tolist() == loader.class_counts == [40, 9, 4]
    assert not torch.equal(second, third)
    again = make_loader(dataset, batch_size=7, image_size=24, workers=0)
    again.set_epoch(1)
    assert torch.equal(epoch(again)[0], second)


def test_class_balanced(dataset):
    _, labels = epoch(make_loader(dataset, batch_size=16, image_size=8, sampler="class_balanced"))
    assert sorted(labels.bincount().tolist()) == [17, 18, 18]


def test_evaluation_sees_what_torchvision_would(dataset):
    images, labels = epoch(make_loader(dataset, "test", batch_size=3, image_size=21))
    opened = open_dataset(dataset)
    steps = transforms.Resize(24), transforms.CenterCrop(21), transforms.ToTensor()
    prepare = transforms.Compose([*steps, transforms.Normalize(IMAGENET_MEAN, IMAGENET_STD)])
    wanted = torch.stack([prepare(open_upright_rgb(opened.read("test", n))) for n in range(7)])
    torch.testing.assert_close(images, wanted, atol=1.1 / 255 / min(IMAGENET_STD), rtol=0)
    assert labels.tolist() == opened.index("test").label.tolist()


def test_threads_and_open_files_stay_flat(dataset):
    loader, held = make_loader(dataset, batch_size=8, image_size=8), []
    for _ in range(6):
        epoch(loader)
        next(iter(loader))  # a pass that is dropped half-way
        held.append((psutil.Process().num_fds(), threading.active_count()))
    assert held[-1] <= held[1]


def pillow_views(files, views):
    images = [open_upright_rgb(data) for data in files]
    positions = np.arange(len(files))
    boxes = views.boxes(positions, np.array([image.size[::-1] for image in images]))
    for image, (top, left, height, width), flip in zip(
        images, boxes.tolist(), views.flips(positions), strict=True
    ):
        crop = image.crop((left, top, left + width, top + height)).resize((32, 32), Image.Resampling.BILINEAR)
        yield np.asarray(ImageOps.mirror(crop) if flip else crop, float)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("real", [False, True])
def test_training_crops_show_what_pillow_would(real, on_device, request):
    files = list(ordinary_files((400, 300)).values())
    if real:
        photos = request.getfixturevalue("real_data")("imagenet-sample").glob("imagenet-sample/*/*")
        files = [path.read_bytes() for path in sorted(photos)[:60]]
    views, out = Views(RAW, ImageAugment(), 0, "s"), np.zeros((len(files), 32, 32, 3), np.uint8)
    if on_device:
        out = (
            crop_views_on_device(
                prepare(files, np.arange(len(files)), views),
                np.arange(len(files)),
                views,
                torch.device(DEVICE),
            )
            .cpu()
            .numpy()
        )
    else:
        crop_views(files, np.arange(len(files)), views, out)
    # A decoder's reduced scale moves a box by under one output pixel, so blocks of pixels are compared.
    differences = (out - np.stack(list(pillow_views(files, views)))).reshape(-1, 4, 8, 4, 8, 3).mean((2, 4))
    assert np.abs(differences).mean() < 3
    assert np.abs(differences).mean((1, 2, 3)).max() < 12  # another box of the image is off by tens


def test_batched_crops_of_thumbnails_are_pillows():
    images, views = (
        [picture(seed, (24, 20)) for seed in range(20)],
        Views(RAW, ImageAugment(flip=False), 0, "s"),
    )
    ours = training_crops(torch.from_numpy(np.stack(images)), np.arange(20), views)
    assert np.abs(ours.numpy() - np.stack(list(pillow_views(list(map(encoded, images)), views)))).max() <= 2


def test_crops_are_distributed_as_torchvisions():
    ours = Views(RAW, ImageAugment(), 0, "s").boxes(np.arange(1500), np.array([[120, 200]] * 1500))
    torch.manual_seed(0)
    image = torch.empty(3, 120, 200)
    theirs = np.array(
        [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)]
    )
    assert min(stats.ks_2samp(ours, theirs).pvalue) > 1e-3


def test_shift_flip_rotation_and_cutout():
    images, positions = [picture(seed, (32, 32)) for seed in range(12)], np.arange(12)
    views = Views(RAW, ImageAugment("padded", rotation=15, cutout=8), 0, "s")
    ours = finish(torch.from_numpy(np.stack(images)), positions, views, flipped=False).permute(0, 2, 3, 1)
    choices = (
        views.shifts(positions).tolist(),
        views.flips(positions),
        views.angles(positions),
        views.cutouts(positions),
    )
    for image, result, (down, right), flip, angle, (top, left) in zip(images, ours, *choices, strict=True):
        image = image.crop((right, down, right + 32, down + 32))
        wanted = np.array((ImageOps.mirror(image) if flip else image).rotate(np.degrees(angle)), float)
        wanted[max(top, 0) : top + 8, max(left, 0) : left + 8] = 0
        assert (np.abs(result.numpy() - wanted) < 0.01).mean() > 0.99


def test_colour_jitter_is_brightness_contrast_and_saturation():
    image, positions = picture(0, (32, 32)).point(lambda value: 70 + value // 4), np.arange(5)
    views = Views(RAW, ImageAugment("none", flip=False, color_jitter=0.4), 0, "s")
    ours = finish(torch.from_numpy(np.stack([image] * 5)), positions, views, flipped=False).permute(
        0, 2, 3, 1
    )
    for result, factors in zip(ours, views.jitters(positions), strict=True):
        wanted = image
        for kind, factor in zip(("Brightness", "Contrast", "Color"), factors, strict=True):
            wanted = getattr(ImageEnhance, kind)(wanted).enhance(factor)
        assert np.abs(result.numpy() - np.asarray(wanted)).mean() < 2


@pytest.mark.parametrize(
    ("operation", "level", "pillow"),
    [
        (3, 8 / 32 / 0.45, lambda image: image.crop((8, 0, 40, 32))),
        (4, 2 / 3, lambda image: image.rotate(90)),
        (5, -0.5, lambda image: ImageEnhance.Brightness(image).enhance(0.505)),
        (6, 0.5, lambda image: ImageEnhance.Color(image).enhance(1.495)),
        (7, -0.5, lambda image: ImageEnhance.Contrast(image).enhance(0.505)),
        (9, 1.0, lambda image: ImageOps.posterize(image, 2)),
        (10, 0.5, lambda image: ImageOps.solarize(image, 128)),
        (11, 0.3, ImageOps.autocontrast),
        (13, 1.0, lambda image: image),
    ],
)
def test_trivial_augment_operations_are_pillows(operation, level, pillow):
    image = picture(0, (32, 32)).point(lambda value: 40 + value * 2 // 3)
    ours = trivial_augment(
        torch.from_numpy(np.stack([image] * 2)), np.array([13, operation]), np.array([1, level])
    )
    assert np.array_equal(ours[0], image)
    assert np.abs(ours[1].numpy() - np.asarray(pillow(image), float)).max() <= 2
