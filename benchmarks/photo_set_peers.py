"""What a competent user would write for `train` and `test` folders. Each prints its balanced accuracy."""

import sys
from typing import Any

import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

EPOCHS = 8


def scikit_learn(photos: str, quick: bool) -> float:
    """Class-weighted logistic regression, on the backbone of `finetune.yaml`."""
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


def timm_tuning(photos: str, quick: bool) -> float:
    """All of an ImageNet ResNet-18, with the class prior in the loss."""
    name, size, epochs = ("test_resnet", 32, 1) if quick else ("resnet18.a1_in1k", 224, EPOCHS)
    torch.manual_seed(0)
    varied = timm.data.create_transform(size, is_training=True, scale=(0.5, 1), color_jitter=0)
    train = ImageFolder(f"{photos}/train", varied)
    test = ImageFolder(f"{photos}/test", timm.data.create_transform(size, crop_pct=1, crop_mode="squash"))
    network = timm.create_model(name, pretrained=not quick, num_classes=len(train.classes))
    network.to(memory_format=torch.channels_last)
    batches, prior = (
        DataLoader(train, 32, shuffle=True, drop_last=True),
        torch.tensor(train.targets).bincount().log(),
    )
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=epochs * len(batches))
    for images, labels in (batch for _ in range(epochs) for batch in batches):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(network(images) + prior, labels).backward()
        optimizer.step()
        schedule.step()
    return float(balanced_accuracy_score(test.targets, _outputs(network, test).argmax(1)))


@torch.inference_mode()
def _outputs(network: Any, images: ImageFolder) -> torch.Tensor:
    return torch.cat([network.eval()(batch) for batch, _ in DataLoader(images, 8)])


if __name__ == "__main__":
    peers = {peer.__name__: peer for peer in (scikit_learn, timm_tuning)}
    print(100 * peers[sys.argv[1]](sys.argv[2], quick=len(sys.argv) > 3))
