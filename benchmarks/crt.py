"""The cRT stage at ImageNet-LT's class counts, against a script that trains a head on cached features.

Both start from the files. The script encodes each image once. By default we do more, for accuracy:
BatchNorm's statistics are estimated again, and a rare class gets several views. We are timed both ways.
"""

import argparse
import csv
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import timm
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

from benchmarks import inputs
from benchmarks.harness import OURS, Row, arguments, report, side_by_side
from benchmarks.trainer import train
from tdma_scale.shards.workers import usable_cores

EPOCHS, BATCH, LR = 10, 512, 0.2
FEW_COUNTS = [20, 4]
ONE_VIEW = {"stages.crt.views_per_class": 1, "stages.crt.batch_norm": "frozen"}


def on_cached_features(images: Path, size: int, options: argparse.Namespace) -> None:
    device, on_gpu = options.device, options.device.type == "cuda"
    backbone = timm.create_model(options.backbone, num_classes=0).eval()
    backbone.to(device, memory_format=torch.channels_last)
    folder = ImageFolder(images, timm.data.create_transform(size))
    # On a CPU the backbone has every core, and starting workers would cost more than they save.
    loader = DataLoader(folder, 256 if on_gpu else 16, num_workers=usable_cores() * on_gpu, pin_memory=on_gpu)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=options.precision == "bf16"):
        batches = (
            batch.to(device, memory_format=torch.channels_last, non_blocking=True) for batch, _ in loader
        )
        features = torch.cat([backbone(batch).float() for batch in batches])
    labels = torch.tensor(folder.targets, device=device)
    head = nn.Linear(features.shape[1], len(folder.classes), device=device)
    optimizer = torch.optim.SGD(head.parameters(), LR, momentum=0.9, weight_decay=5e-4, fused=True)
    for _ in range(EPOCHS):
        for rows in torch.multinomial(1 / labels.bincount()[labels], len(labels), True).split(BATCH):
            optimizer.zero_grad()
            cross_entropy(head(features[rows]), labels[rows]).backward()
            optimizer.step()


def contenders(
    options: argparse.Namespace, files: Sequence[Path], counts: Sequence[int], into: Path
) -> dict[str, Callable[[], object]]:
    size = 32 if options.quick else 224
    stage = {
        "train": "classifier",
        "sampler": "class_balanced",
        "epochs": EPOCHS,
        "batch_size": BATCH,
        "lr": LR,
    }
    recipe = {
        "precision": options.precision,
        "data": {"root": str(inputs.dataset_of(files, counts, into)), "image_size": size},
        "model": {"backbone": options.backbone},
        "stages": {"crt": stage},
    }
    (into / "crt.yaml").write_text(json.dumps(recipe))
    return {
        OURS: partial(train, str(into / "crt.yaml"), {}),
        "script on cached features": partial(on_cached_features, into / "images", size, options),
        "ours, one view of each image": partial(train, str(into / "crt.yaml"), ONE_VIEW),
    }


def rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    counts, files = FEW_COUNTS, (inputs.thumbnails(None, scratch) if options.quick else [])
    if options.quick:
        options.backbone, options.precision = "test_resnet", "fp32"
    else:
        if options.data is None:
            raise SystemExit("This benchmark needs the class counts: pass --data (see docs/development.md).")
        with (options.data / "imagenet-lt-train-counts.csv").open() as table:
            counts = [int(row[-1]) for row in list(csv.reader(table))[1:]][:: options.every]
        files = inputs.photos(options.data, scratch)
        # All need the same late imports of PyTorch, which whoever went first would pay for.
        side_by_side(contenders(options, files, FEW_COUNTS, scratch / "warm-up"), repeats=0)
    yield Row(
        f"cRT on {options.backbone}, {sum(counts):,} images of {len(counts):,} classes",
        side_by_side(contenders(options, files, counts, scratch / "crt"), repeats=options.repeats, warmup=0),
    )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--every", type=int, default=50, help="take every n-th class")
    parser.add_argument("--backbone", default="resnext50_32x4d", help="a timm model")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--repeats", type=int, default=1)
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        report(rows(chosen, Path(temporary)), chosen)
