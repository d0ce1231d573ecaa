"""Training batches, as normalised floats, against TorchCodec, WebDataset, timm and LitData.

Every contender has all the cores, and makes one pass before the clock starts. The peers' workers outlive a
pass, so their start and their imports are not timed.
"""

import argparse
import io
import multiprocessing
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
from torch.utils.data import DataLoader, Dataset
from torchvision import datasets
from torchvision.transforms import (
    Compose,
    Normalize,
    RandomHorizontalFlip,
    RandomResizedCrop,
    ToTensor,
    v2,
)

from benchmarks import inputs
from benchmarks.harness import OURS, Row, arguments, report, side_by_side
from tdma_scale import make_loader
from tdma_scale.data.transforms import IMAGENET_MEAN, IMAGENET_STD
from tdma_scale.shards.dataset import open_dataset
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


class Jpegs(Dataset[tuple[torch.Tensor, int]]):
    """TorchCodec's decoder, and transforms on uint8 tensors."""

    def __init__(self, images: Path) -> None:
        self._samples = datasets.ImageFolder(images).samples
        self._view = v2.Compose([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()])

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, number: int) -> tuple[torch.Tensor, int]:
        from torchcodec.decoders import decode_jpeg

        path, label = self._samples[number]
        return self._view(decode_jpeg(path)), label


class Normalized:
    """Normalises whole batches as they arrive, so that the workers send bytes and not floats."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = loader

    def __iter__(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        mean, std = (255 * torch.tensor(values).view(3, 1, 1) for values in (IMAGENET_MEAN, IMAGENET_STD))
        for images, labels in self._loader:
            yield images.float().sub_(mean).div_(std), labels


def torchcodec_loader(images: Path, batch_size: int) -> Iterable[Any]:
    return Normalized(torch_loader(Jpegs(images), batch_size, shuffle=True))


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


def stored_files(dataset: Path) -> Path:
    """A dataset's images as they are in its shards, as files in class folders."""
    opened, root = open_dataset(dataset), dataset.with_name("stored")
    for number, label in enumerate(opened.index("train").label.tolist()):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        (root / str(label) / f"{number}.jpg").write_bytes(opened.read("train", number))
    return root


def epochs(work: str, loaders: dict[str, Iterable[Any]], images: int, quick: bool) -> Row:
    passes: dict[str, Callable[[], object]] = {
        name: partial(deque, loader, 0) for name, loader in loaders.items()
    }
    row = Row(work, side_by_side(passes, repeats=1 if quick else 3, warmup=not quick))
    row.notes["images a second, ours"] = images / row.median(OURS)
    return row


def rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    counts, batch_size = ([12, 12], 4) if options.quick else ([384] * 12, 64)
    files, cpu = inputs.photos(options.data, scratch), torch.device("cpu")
    original = inputs.dataset_of(files, counts, scratch / "original")
    small = inputs.dataset_of(files, counts, scratch / "small", short_side=256)
    loaders = {
        OURS: make_loader(original, batch_size=batch_size, workers=WORKERS),
        "TorchCodec + torchvision": torchcodec_loader(original.with_name("images"), batch_size),
        "WebDataset + torchvision": webdataset_loader(original, batch_size),
        "timm": timm_loader(original.with_name("images"), batch_size, cpu),
    }
    if find_spec("litdata"):
        loaders["LitData"] = litdata_loader(original.with_name("images"), batch_size)
    yield epochs("ImageNet JPEGs, original files", loaders, sum(counts), options.quick)
    loaders = {
        OURS: make_loader(small, batch_size=batch_size, workers=WORKERS),
        "TorchCodec, the same files": torchcodec_loader(stored_files(small), batch_size),
        "WebDataset, the same shards": webdataset_loader(small, batch_size),
    }
    yield epochs("ImageNet JPEGs, --short-side 256", loaders, sum(counts), options.quick)


if __name__ == "__main__":
    chosen = arguments(__doc__).parse_args()
    # The peers' workers then share one import, as they would if they were forked.
    multiprocessing.set_forkserver_preload(
        ["tdma_scale.data.epochs", "timm.data", "torchcodec", "webdataset"]
    )
    with tempfile.TemporaryDirectory() as temporary:
        report(rows(chosen, Path(temporary)), chosen)
