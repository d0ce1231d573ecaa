"""Builds a stage's feature augmentation."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tdma_scale.engine.stages.feeds import FeatureCache
from tdma_scale.engine.stages.text import ClassTexts
from tdma_scale.errors import UserError
from tdma_scale.model.augment import TextAugment
from tdma_scale.probe.fitting import Examples
from tdma_scale.recipe.methods import StageMethods

ROWS = 1024  # augmented at a time


def build_augment(
    methods: StageMethods,
    texts: ClassTexts,
    cache: FeatureCache | None,
    *,
    class_counts: Tensor,
    feature_dim: int,
    seed: int,
    learned: Tensor | None,
) -> nn.Module | None:
    """A bank goes through the fused kernel. `learned` is the projection that an earlier stage left."""
    method, stage, text = methods.augmentation, methods.stage, texts.settings
    if method is None:
        return None
    offered: dict[str, Any] = {"draws": text.draws, "strength": stage.strength, "text_pull": stage.text_pull}
    offered["bank"] = texts.bank() if methods.draws_from_text else None
    offered["text_directions"] = texts.directions(feature_dim) if methods.needs_text_directions else None
    if cache and methods.needs_cached_features:
        # On the host, where sums have a fixed order and so are the same on every rank.
        offered |= {"features": cache.features.cpu(), "labels": cache.labels}
    made = method.build(
        stage.augment_options, class_counts=class_counts, feature_dim=feature_dim, seed=seed, **offered
    )
    if isinstance(made, nn.Module):
        return made
    if not (isinstance(made, Tensor) and made.ndim == 3 and len(made) == len(class_counts)):
        raise UserError(
            f"The augmentation {method.name} must give a module, or a bank of [classes, variants, width]."
        )
    strength = 1.0 if method.takes("strength") else stage.strength
    projection = "identity" if made.shape[2] == feature_dim else "learned"
    if methods.draws_from_text:
        projection, strength = text.projection, strength if text.sign == "paper" else -strength
    augment = TextAugment(made, feature_dim, text.draws, projection=projection, strength=strength, seed=seed)  # type: ignore[arg-type]
    if augment.projection is not None and learned is not None and learned.shape == augment.projection.shape:
        augment.projection.data.copy_(learned)
    return augment


def augmented_examples(examples: Examples, methods: StageMethods, texts: ClassTexts, seed: int) -> Examples:
    if methods.augmentation is None:
        return examples
    features, labels = examples.features, torch.from_numpy(examples.labels)
    augment = build_augment(
        methods,
        texts,
        FeatureCache(features, labels, np.ones(len(labels), np.int64), features.device),
        class_counts=torch.bincount(labels, minlength=examples.classes).float(),
        feature_dim=features.shape[1],
        seed=seed,
        learned=None,
    )
    if augment is None or list(augment.parameters()):
        raise UserError(
            f"{methods.key} takes no steps, so its augmentation cannot learn a projection or anything else. "
            "Use finetune_steps.yaml, or a backbone that shares the text's space."
        )
    torch.manual_seed(seed)
    return with_draws(examples, augment)


@torch.no_grad()
def with_draws(examples: Examples, augment: nn.Module) -> Examples:
    """A probe takes its classes' means and spread from clean and augmented features in equal parts."""
    features, labels = examples.features, torch.from_numpy(examples.labels)
    averaged, varied = features.clone(), features.clone()
    for rows in torch.arange(len(labels)).split(ROWS):
        drawn = augment(features[rows], labels[rows]).reshape(len(rows), -1, features.shape[1])
        averaged[rows], varied[rows[1::2]] = (features[rows] + drawn.mean(1)) / 2, drawn[1::2, 0]
    return replace(examples, augmented=(averaged, varied))
