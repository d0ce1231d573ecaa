"""ResNeXt-50 on ImageNet-sized JPEGs: what the augmentation adds to a step, and files to optimizer step."""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks import inputs
from benchmarks.augmentation import VARIANTS, trainers_loss
from benchmarks.harness import OURS, Row, arguments, report, side_by_side
from benchmarks.trainer import train, window_seconds
from tdma_scale import TextAugment
from tdma_scale.shards.workers import usable_cores

CLASSES = 1000
PEER, ON_DEVICE, ADDED = "timm-style loop", "ours, data.decode=device", "added, percent"


def sizes(options: argparse.Namespace) -> tuple[str, int, int]:
    """The backbone, the batch, and the steps of an epoch."""
    if options.quick:
        return "test_resnet", 2, 2
    return "resnext50_32x4d", 256 if options.device.type == "cuda" else 16, 24


def training_step(name: str, device: torch.device) -> Callable[..., None]:
    """As timm's script takes it: autocast and channels-last. The head is in float32, as the trainer's is."""
    torch.backends.cudnn.benchmark, on_gpu = True, device.type == "cuda"
    backbone = timm.create_model(name, num_classes=0)
    head = nn.Linear(backbone.num_features, CLASSES)
    augment = TextAugment(torch.randn(CLASSES, VARIANTS, 512 if on_gpu else 8), backbone.num_features)
    everything = nn.ModuleList([backbone, head, augment]).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(everything.parameters(), 0.01, momentum=0.9, weight_decay=5e-4)
    seed = torch.tensor(0, device=device)

    def step(images: Tensor, labels: Tensor, augmented: bool = False) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
            features = backbone(images.contiguous(memory_format=torch.channels_last)).float()
        if augmented:
            loss = trainers_loss(augment, head, features, labels, seed)
        else:
            loss = cross_entropy(head(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def step_row(options: argparse.Namespace) -> Row:
    (name, batch, steps), device = sizes(options), options.device
    images = torch.randn(batch, 3, 224, 224, device=device)
    labels, step = torch.randint(CLASSES, (batch,), device=device), training_step(name, device)
    contenders = {OURS: lambda: step(images, labels, True), "no augmentation": lambda: step(images, labels)}
    row = Row(f"a {name} step, batch {batch}", side_by_side(contenders, repeats=steps, warmup=2))
    row.notes[ADDED] = 100 * (row.median(OURS) / row.median("no augmentation") - 1)
    return row


def epoch_row(options: argparse.Namespace, scratch: Path) -> Row:
    """The first epoch of each, which compiles or starts workers, is left out."""
    (name, batch, steps), device = sizes(options), options.device
    files = inputs.photos(None if options.quick else options.data, scratch)
    dataset = inputs.dataset_of(files, [batch] * steps, scratch / "imagenet")
    settings: dict[str, Any] = {
        "data.root": str(dataset),
        "data.images.color_jitter": 0,
        "model.backbone": name,
        "stages.crt": None,
        "stages.representation": {"epochs": 3, "lr": 0.01, "batch_size": batch},
        "log_every": steps,
        "compile": device.type == "cuda",  # as the 90-epoch run would by itself
    }
    seconds = {
        label: window_seconds(train("imagenet_lt_crt", settings | {"data.decode": decoder}))[1:]
        for label, decoder in ((OURS, "workers"), (ON_DEVICE, "device"))
    }
    workers = 0 if options.quick else usable_cores()
    loader = timm.data.create_loader(
        timm.data.create_dataset("", str(dataset.with_name("images"))),
        224,
        batch,
        is_training=True,
        color_jitter=None,
        num_workers=workers,
        persistent_workers=workers > 0,
        pin_memory=device.type == "cuda",
        device=device,
    )
    step = training_step(name, device)
    seconds |= side_by_side({PEER: lambda: [step(*pair) for pair in loader]}, repeats=2)
    row = Row(f"JPEG to optimizer step, {batch * steps:,} images", seconds)
    row.notes["images a second, ours"] = batch * steps / row.median(OURS)
    return row


if __name__ == "__main__":
    chosen = arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        report([step_row(chosen), epoch_row(chosen, Path(temporary))], chosen)
