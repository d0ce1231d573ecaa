"""A dataset's training images as a probe takes them."""

import numpy as np
import torch

from tdma_scale.errors import UserError
from tdma_scale.inference.reader import Reader
from tdma_scale.model.backbones.from_joined import Joined
from tdma_scale.model.classifier import Classifier
from tdma_scale.probe.fitting import Examples
from tdma_scale.terminal import remarks

MOST_BYTES = 8 * 2**30


def training_examples(reader: Reader, model: Classifier, title: str, dtype: torch.dtype) -> Examples:
    """Labels are the dataset's, whatever classes the model has."""
    dataset, width = reader.dataset, model.head.in_features
    labels = dataset.index("train").label.astype(np.int64)
    if 4 * width * len(labels) > MOST_BYTES:
        raise UserError(
            f"The features of {len(labels):,} images would take more than the limit of 8 GiB, which is "
            f"{MOST_BYTES // (4 * width):,} images with this backbone. Use a backbone with fewer features."
        )
    features = reader.features(model, "train", title, np.arange(len(labels)), dtype).cpu()
    parts, scales = {"the features": slice(0, width)}, torch.ones(width)
    if isinstance(model.backbone, Joined):
        members = model.backbone.members
        parts = {part.name: part.columns for part in model.backbone.parts() if not members[part.member].tuned}
        if any(member.tuned for member in members) and reader.processes.is_main:
            remarks.print("The tuned member has learned the labels, so the new heads do without it.")
        # Means, spreads and peaks are of different sizes.
        for columns in (part.columns for part in model.backbone.parts() if part.pooled):
            scales[columns] = features[:, columns].std(0, correction=0).clamp_min(1e-4)
    groups = dataset.origins("train").groups.astype(np.int64)
    return Examples(features, labels, groups, len(dataset.manifest.classes), parts, scales)
