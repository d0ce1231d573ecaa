"""What a competent user would write for `train` and `test` folders. Each prints its balanced accuracy.

AutoGluon's own environment runs this file too, so it imports nothing of ours.
"""

import itertools
import sys
import time
from typing import Any

import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

RATE, HEAD_RATE, WARMUP = 1e-3, 2e-2, 0.1  # a new head has far to go in a few hundred steps


def scikit_learn(photos: str, seconds: float, quick: bool) -> float:
    """Class-weighted logistic regression, on the backbone of `finetune.yaml`. It takes the time it needs."""
    import open_clip

    if quick:
        network = timm.create_model("test_vit", num_classes=0, img_size=32)
        transform = timm.data.create_transform(32)
    else:
        model, transform = open_clip.create_model_from_pretrained("hf-hub:timm/ViT-B-16-SigLIP2")
        network = model.visual
    train, test = (ImageFolder(f"{photos}/{split}", transform) for split in ("train", "test"))
    head = LogisticRegression(class_weight="balanced", max_iter=1000)
    head.fit(_outputs(network, train).numpy(), train.targets)
    return float(balanced_accuracy_score(test.targets, head.predict(_outputs(network, test).numpy())))


def timm_tuning(photos: str, seconds: float, quick: bool) -> float:
    """All of an ImageNet ResNet-18, with the class prior in the loss, and a rate that ends with the time."""
    name, size = ("test_resnet", 32) if quick else ("resnet18.a1_in1k", 224)
    torch.manual_seed(0)
    varied = timm.data.create_transform(size, is_training=True, scale=(0.5, 1), color_jitter=0)
    train = ImageFolder(f"{photos}/train", varied)
    test = ImageFolder(f"{photos}/test", timm.data.create_transform(size, crop_pct=1, crop_mode="squash"))
    network = timm.create_model(name, pretrained=not quick, num_classes=len(train.classes))
    network.to(memory_format=torch.channels_last)
    batches = DataLoader(train, 32, shuffle=True, drop_last=True)
    prior = torch.tensor(train.targets).bincount().log()
    body = [weights for name, weights in network.named_parameters() if not name.startswith("fc.")]
    groups = [{"params": body, "peak": RATE}, {"params": list(network.fc.parameters()), "peak": HEAD_RATE}]
    optimizer, started = torch.optim.AdamW(groups, weight_decay=0.05, fused=True), time.perf_counter()
    for images, labels in itertools.chain.from_iterable(itertools.repeat(batches)):
        if (done := (time.perf_counter() - started) / seconds) >= 1:
            break
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min(done / WARMUP, (1 - done) / (1 - WARMUP))
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images) + prior, labels).backward()
        optimizer.step()
    return float(balanced_accuracy_score(test.targets, _outputs(network, test).argmax(1)))


def autogluon(photos: str, seconds: float, quick: bool) -> float:
    """The quickest preset, with the weighted focal loss that its manual advises for imbalanced classes."""
    import pandas as pd
    from autogluon.multimodal import MultiModalPredictor

    train, test = (
        pd.DataFrame(ImageFolder(f"{photos}/{split}").samples, columns=["image", "label"])
        for split in ("train", "test")
    )
    weights = 1 / train.label.value_counts().sort_index()
    settings = {
        "optim.loss_func": "focal_loss",
        "optim.focal_loss.alpha": (weights / weights.mean()).tolist(),
        "env.batch_size": 32,  # its 128 would leave a CPU only a few dozen steps
        "env.per_gpu_batch_size": 32,
    }
    predictor = MultiModalPredictor("label", problem_type="multiclass", presets="medium_quality")
    predictor.fit(train, time_limit=round(seconds), hyperparameters=settings)
    return float(balanced_accuracy_score(test.label, predictor.predict(test[["image"]])))


@torch.inference_mode()
def _outputs(network: Any, images: ImageFolder) -> torch.Tensor:
    return torch.cat([network.eval()(batch) for batch, _ in DataLoader(images, 8)])


if __name__ == "__main__":
    peers = {peer.__name__: peer for peer in (scikit_learn, timm_tuning, autogluon)}
    name, photos, seconds, *quick = sys.argv[1:]
    print(f"\n{100 * peers[name](photos, float(seconds), bool(quick))}")
