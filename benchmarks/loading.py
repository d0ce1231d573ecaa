"""Training batches, as normalised floats, against WebDataset, timm, LitData and torchvision's CIFAR.

Every contender has all the cores, and makes one pass before the clock starts.
"""

import argparse
import io
import tempfile
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets
from torchvision.transforms import (
    Compose,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    ToTensor,
)

from benchmarks import inputs
from benchmarks.harness import OURS, Row, arguments, report, side_by_side
from tdma_scale import make_loader
from tdma_scale.data.transforms import IMAGENET_MEAN, IMAGENET_STD, ImageAugment
from tdma_scale.shards.workers import usable_cores

FINISH = [RandomHorizontalFlip(), ToTensor(), Normalize(IMAGENET_MEAN, IMAGENET_STD)]
PHOTO = Compose([RandomResizedCrop(224), *FINISH])
WORKERS = usable_cores()


def torch_loader(source: Any, batch_size: int, **options: Any) -> Iterable[Any]:
    return DataLoader(source, batch_size, num_workers=WORKERS, persistent_workers=True, **options)


def webdataset_loader(dataset: Path, batch_size: int) -> Iterable[Any]:
    import webdataset

    tars = [str(tar) for tar in sorted(dataset.glob("*.tar"))]
    source = webdataset.WebDataset(tars, shardshuffle=100, empty_check=False)
    samples = source.shuffle(200).decode("pil").to_tuple("jpg;png", "cls").map_tuple(PHOTO, int)
    return torch_loader(samples, batch_size)


def timm_loader(images: Path, batch_size: int, device: torch.device, workers: int = WORKERS) -> Iterable[Any]:
    from timm.data import create_dataset, create_loader

    options = {"is_training": True, "color_jitter": None, "num_workers": workers, "device": device}
    loader: Iterable[Any] = create_loader(create_dataset("", str(images)), 224, batch_size, **options)
    return loader


def _litdata_record(file: Path) -> dict[str, Any]:
    return {"image": file.read_bytes(), "label": 0}


def _litdata_sample(record: dict[str, Any]) -> tuple[torch.Tensor, int]:
    return PHOTO(Image.open(io.BytesIO(record["image"])).convert("RGB")), record["label"]


def litdata_loader(images: Path, batch_size: int) -> Iterable[Any]:
    import litdata
    from litdata.streaming.cache import Cache

    folder = images.with_name("litdata")
    folder.mkdir()
    cache = Cache(str(folder), chunk_bytes="8MB")
    for number, file in enumerate(sorted(images.glob("*/*"))):
        cache[number] = _litdata_record(file)
    cache.done()
    cache.merge()
    return torch_loader(
        litdata.StreamingDataset(str(folder), shuffle=True, transform=_litdata_sample), batch_size
    )


def cifar_in_memory(images: Path, transform: Callable[..., Any]) -> Any:
    """torchvision's own class, filled with these images in place of its download."""
    folder = datasets.ImageFolder(images)
    cifar = datasets.CIFAR100.__new__(datasets.CIFAR100)
    cifar.data = np.stack([np.asarray(folder.loader(path)) for path, _ in folder.samples])
    cifar.targets, cifar.transform, cifar.target_transform = folder.targets, transform, None
    return cifar


def epochs(work: str, loaders: dict[str, Iterable[Any]], images: int, quick: bool, calls: int = 1) -> Row:
    passes = {name: partial(deque, loader, 0) for name, loader in loaders.items()}
    row = Row(work, side_by_side(passes, repeats=1 if quick else 3, warmup=not quick, calls=calls))
    row.notes["images a second, ours"] = images / row.median(OURS)
    return row


def rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    counts, batch_size = ([12, 12], 4) if options.quick else ([384] * 12, 64)
    files, cpu = inputs.photos(options.data, scratch), torch.device("cpu")
    original = inputs.dataset_of(files, counts, scratch / "original")
    small = inputs.dataset_of(files, counts, scratch / "small", short_side=256)
    loaders = {
        OURS: make_loader(original, batch_size=batch_size, workers=WORKERS),
        "WebDataset + torchvision": webdataset_loader(original, batch_size),
        "timm": timm_loader(original.with_name("images"), batch_size, cpu),
    }
    if find_spec("litdata"):
        loaders["LitData"] = litdata_loader(original.with_name("images"), batch_size)
    yield epochs("ImageNet JPEGs, original files", loaders, sum(counts), options.quick)
    loaders = {
        OURS: make_loader(small, batch_size=batch_size, workers=WORKERS),
        "WebDataset, original files": loaders["WebDataset + torchvision"],
        "WebDataset, the same shards": webdataset_loader(small, batch_size),
    }
    yield epochs("ImageNet JPEGs, --short-side 256", loaders, sum(counts), options.quick)

    counts = counts if options.quick else inputs.CIFAR_100_LT
    tiny = inputs.dataset_of(inputs.thumbnails(options.data, scratch), counts, scratch / "tiny")
    cifar = cifar_in_memory(tiny.with_name("images"), Compose([RandomCrop(32, 4), *FINISH]))
    loaders = {
        OURS: make_loader(
            tiny, batch_size=128, image_size=32, workers=WORKERS, augment=ImageAugment("padded")
        ),
        "torchvision's CIFAR": torch_loader(cifar, 128, shuffle=True),
    }
    yield epochs("32-pixel images, padded crop and flip", loaders, sum(counts), options.quick, calls=5)


if __name__ == "__main__":
    chosen = arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        report(rows(chosen, Path(temporary)), chosen)
