"""The cRT stage at ImageNet-LT's class counts, against running the frozen backbone on every drawn sample.

By default the images are 32-pixel ones and the backbone is small, so that it takes minutes. The peer has its
images decoded in memory and does not augment them; our time includes reading, decoding and saving.
"""

import argparse
import csv
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from PIL import ImageOps
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.datasets import ImageFolder

from benchmarks import inputs
from benchmarks.harness import OURS, Row, arguments, report, side_by_side
from benchmarks.trainer import train
from tdma_scale.model.backbones.building import create_backbone, feature_width

EPOCHS, BATCH, LR = 10, 512, 0.2
FEW_COUNTS = [20, 4]
BACKBONES: dict[str, tuple[int, dict[str, Any]]] = {  # the image size, and the constructor's options
    "convnet": (32, {"widths": [32, 64, 128, 256, 512]}),
    "resnet18_cifar": (32, {}),
    "resnext50_32x4d": (224, {}),
}


def every_draw(name: str, pixels: torch.Tensor, labels: torch.Tensor, device: torch.device) -> None:
    size, options = BACKBONES[name]
    backbone = create_backbone(name, pretrained=False, image_size=size, options=options)[0]
    backbone.to(device, memory_format=torch.channels_last).train().requires_grad_(False)  # type: ignore[call-overload]
    head = nn.Linear(feature_width(backbone), int(labels.max()) + 1, device=device)
    optimizer = torch.optim.SGD(head.parameters(), LR, momentum=0.9, weight_decay=5e-4)
    for _ in range(EPOCHS):
        for rows in torch.multinomial(1 / labels.bincount()[labels], len(labels), True).split(BATCH):
            with torch.autocast(device.type, torch.bfloat16):
                features = backbone(pixels[rows].to(device).permute(0, 3, 1, 2) / 255)
            optimizer.zero_grad()
            cross_entropy(head(features.float()), labels[rows].to(device)).backward()
            optimizer.step()


def contenders(
    options: argparse.Namespace, files: Sequence[Path], counts: Sequence[int], into: Path
) -> dict[str, Callable[[], object]]:
    name, (size, constructor) = options.backbone, BACKBONES[options.backbone]
    stage = {
        "train": "classifier",
        "sampler": "class_balanced",
        "epochs": EPOCHS,
        "batch_size": BATCH,
        "lr": LR,
    }
    recipe = {
        "precision": "bf16",
        "data": {"root": str(inputs.dataset_of(files, counts, into)), "image_size": size},
        "model": {"backbone": name, "options": constructor},
        "stages": {"crt": stage},
    }
    (into / "crt.yaml").write_text(yaml.safe_dump(recipe))
    folder = ImageFolder(into / "images", lambda image: np.array(ImageOps.fit(image, (size, size))))
    pixels = torch.from_numpy(np.stack([image for image, _ in folder]))
    return {
        OURS: lambda: train(str(into / "crt.yaml"), []),
        "backbone on every draw": lambda: every_draw(
            name, pixels, torch.tensor(folder.targets), options.device
        ),
    }


def rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    counts = FEW_COUNTS
    if not options.quick:
        if options.data is None:
            raise SystemExit("This benchmark needs the class counts: pass --data (see docs/development.md).")
        with (options.data / "imagenet-lt-train-counts.csv").open() as table:
            counts = [int(row[-1]) for row in list(csv.reader(table))[1:]][:: options.every]
    files = (inputs.thumbnails if BACKBONES[options.backbone][0] == 32 else inputs.photos)(
        options.data, scratch
    )
    # Both sides need the same late imports of PyTorch, which whoever went first would pay for.
    side_by_side(contenders(options, files, FEW_COUNTS, scratch / "warm-up"), repeats=0)
    yield Row(
        f"cRT on {options.backbone}, {sum(counts):,} images of {len(counts):,} classes",
        side_by_side(contenders(options, files, counts, scratch / "crt"), repeats=options.repeats, warmup=0),
    )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--every", type=int, default=1, help="take every n-th class")
    parser.add_argument("--backbone", choices=list(BACKBONES), default="convnet")
    parser.add_argument("--repeats", type=int, default=1)
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        report(rows(chosen, Path(temporary)), chosen)
