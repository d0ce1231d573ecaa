import threading

import psutil
import pytest
import torch
from torchvision import transforms

from tdma_scale import make_loader
from tdma_scale.data.transforms import IMAGENET_MEAN, IMAGENET_STD
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.images import open_upright_rgb
from tdma_scale.shards.write.sharding import shard_dataset
from tests.images import class_folders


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
