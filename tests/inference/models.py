"""Small models and datasets for the tests of inference."""

from dataclasses import replace

import numpy as np
import torch

from tdma_scale.cli.main import app
from tdma_scale.data.preprocessing import Preprocessing
from tdma_scale.distributed.processes import Processes
from tdma_scale.inference.reader import Reader
from tdma_scale.model.backbones.building import create_backbone
from tdma_scale.model.classifier import Classifier, ModelConfig
from tdma_scale.shards.dataset import open_dataset
from tdma_scale.shards.format.manifest import ClassName
from tests.images import encoded, picture, write

CLASSES = [ClassName(name, name) for name in ("a", "b", "c")]


def call(*words):
    """A command, in this process."""
    app(list(map(str, words)), standalone_mode=False)


def small_model(name="test_vit", size=80, seed=0, flip_average=False, options=None, **preprocessing):
    """With random weights, none of which is at the value that it starts from."""
    torch.manual_seed(seed)
    backbone, architecture, _ = create_backbone(
        name, pretrained=False, image_size=size, options=options or {}
    )
    with torch.no_grad():
        for parameter in backbone.parameters():
            parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.03)
    settings = replace(Preprocessing(size, fit="squash"), **preprocessing)
    return Classifier(backbone, ModelConfig(architecture, CLASSES, [9, 9, 9], settings, flip_average)).eval()


def sharded(folder, classes, size=(90, 70)):
    """`classes` gives the seeds of each class's pictures. The files stay in `folder/photos`."""
    for name, seeds in classes.items():
        for seed in seeds:
            write(folder / "photos" / name / f"{seed:03}.png", encoded(picture(seed, size)))
    call("shard", folder / "photos", folder / "dataset", "--workers", 1)
    return open_dataset(folder / "dataset")


def reader_of(dataset, precision="auto", features_dir=None):
    return Reader(dataset, Processes(), 2, None, features_dir, precision)


def features_of(reader, model, views=None):
    return reader.features(model, "train", "", np.arange(len(reader.dataset.index("train"))), views=views)
