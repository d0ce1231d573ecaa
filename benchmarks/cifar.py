"""CIFAR-100-LT epochs with 30 draws, against a plain PyTorch script with a per-sample augmentation loop.

A CPU trains the small net in float32; a GPU, the paper's ResNet-18 in bfloat16. The first epoch, which
compiles and decodes, is reported apart.
"""

import argparse
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torchvision.transforms import Compose, RandomCrop, RandomRotation

from benchmarks import inputs
from benchmarks.harness import OURS, Row, arguments, report, side_by_side
from benchmarks.loading import FINISH, cifar_in_memory, torch_loader
from benchmarks.trainer import train, window_seconds
from tdma_scale.model.backbones.small_nets import ConvNet, cifar_resnet18

PEER, DRAWS, BATCH, PAPER_EPOCHS = "plain script", 30, 100, 200
BACKBONES = {"convnet": ConvNet, "resnet18_cifar": cifar_resnet18}


def plain_script(images: Path, backbone_name: str, device: torch.device) -> Callable[[], None]:
    cifar = cifar_in_memory(images, Compose([RandomCrop(32, 4), RandomRotation(15), *FINISH]))
    loader, on_gpu = (
        torch_loader(cifar, BATCH, shuffle=True, pin_memory=device.type == "cuda"),
        device.type == "cuda",
    )
    backbone, classes = BACKBONES[backbone_name](), max(cifar.targets) + 1
    width = backbone.num_features
    head, projection = (
        nn.Linear(width, classes),
        nn.Identity() if on_gpu else nn.Linear(512, width, bias=False),
    )
    bank = torch.randn(classes, 96, 512, device=device) / 10
    everything = nn.ModuleList([backbone, head, projection]).to(device)
    optimizer = torch.optim.SGD(everything.parameters(), 0.02, momentum=0.9, nesterov=True, weight_decay=1e-4)

    def epoch() -> None:
        for batch, on_host in loader:
            labels = on_host.to(device, non_blocking=True)
            with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu):
                features, more = backbone(batch.to(device, non_blocking=True)), []
                for feature, label in zip(features, on_host.tolist(), strict=True):
                    deltas = bank[label, torch.randint(bank.shape[1], (DRAWS,), device=device)]
                    more.append(
                        feature + torch.randn(DRAWS, 1, device=device).clamp_min(0.1) * projection(deltas)
                    )
                augmented = cross_entropy(head(torch.cat(more)), labels.repeat_interleave(DRAWS))
                loss = cross_entropy(head(features), labels) + augmented
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return epoch


def rows(options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    on_gpu = options.device.type == "cuda"
    counts, epochs = ([60, 40], 1) if options.quick else (inputs.CIFAR_100_LT, 3)
    dataset = inputs.dataset_of(inputs.thumbnails(options.data, scratch), counts, scratch / "cifar")
    backbone = "resnet18_cifar" if on_gpu else "convnet"
    settings = {
        "data.root": str(dataset),
        "model.backbone": backbone,
        "text.encoder": inputs.offline_encoder(scratch / "encoder"),
        "text.templates": "default",
        "text.attributes": "default",
        "text.projection": "identity" if on_gpu else "learned",
        "stages.representation": {"epochs": epochs + 1, "lr": 0.02, "loss": "cross_entropy"},
        "log_every": math.ceil(sum(counts) / BATCH),
        "compile": on_gpu,  # as the 200-epoch run would by itself
    }
    ours = window_seconds(train("cifar100_lt", settings))
    script = plain_script(dataset.with_name("images"), backbone, options.device)
    row = Row(
        f"a CIFAR-100-LT epoch, {backbone}", {OURS: ours[1:]} | side_by_side({PEER: script}, repeats=epochs)
    )
    row.notes["seconds of our first epoch, after compiling"] = ours[0]
    if on_gpu:
        row.notes.update(
            {
                f"{PAPER_EPOCHS} epochs at that rate, {name}": PAPER_EPOCHS * row.median(name)
                for name in row.seconds
            }
        )
    yield row


if __name__ == "__main__":
    chosen = arguments(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        report(rows(chosen, Path(temporary)), chosen)
