"""A recipe's text settings, turned into each stage's augmentation and anchor."""

import torch
from torch import Tensor

from tdma_scale.engine.context import Context
from tdma_scale.engine.stages.feeds import FeatureCache
from tdma_scale.engine.step.schedule import derive_seed
from tdma_scale.engine.step.stepper import Tensors
from tdma_scale.methods.borrowing import borrowed_bank
from tdma_scale.model.augment import TextAugment, require_equal_widths
from tdma_scale.model.heads import text_directions
from tdma_scale.text.controls import select_deltas


def check_text(context: Context, name: str, feature_dim: int) -> None:
    """Build the bank, so that a mistake in the text settings stops a run before its first step."""
    recipe = context.recipe
    if recipe.stages[name].uses_text:
        width = context.processes.on_main(lambda: context.bank.deltas.shape[2])
        if recipe.text.projection == "identity":
            require_equal_widths(feature_dim, width)


def build_augment(
    context: Context, name: str, feature_dim: int, state: Tensors, cache: FeatureCache | None
) -> TextAugment | None:
    """The stage's augmentation, with the projection that an earlier stage learned, if one fits."""
    recipe, stage = context.recipe, context.recipe.stages[name]
    seed = derive_seed(recipe.seed, name, "text")
    if (kind := stage.augment) == "none":
        return None
    if kind == "borrowed":
        assert cache is not None
        bank = _borrowed(context, name, cache, seed)
        return TextAugment(bank, feature_dim, recipe.text.draws, projection="identity", seed=seed)
    augment = TextAugment(
        context.processes.on_main(lambda: select_deltas(context.bank, kind, seed)),
        feature_dim,
        recipe.text.draws,
        projection=recipe.text.projection,
        strength=stage.strength if recipe.text.sign == "paper" else -stage.strength,
        seed=seed,
    )
    learned = state.get("projection")
    if augment.projection is not None and learned is not None and learned.shape == augment.projection.shape:
        augment.projection.data.copy_(learned)
    return augment


def build_anchor(context: Context, name: str, feature_dim: int) -> Tensor | None:
    """The fixed part of the stage's head."""
    length = context.recipe.stages[name].text_anchor
    return length * _class_directions(context, feature_dim) if length else None


def _borrowed(context: Context, name: str, cache: FeatureCache, seed: int) -> Tensor:
    stage = context.recipe.stages[name]
    text = _class_directions(context, cache.features.shape[1]) if stage.text_pull else None
    counts = torch.tensor(context.train_counts)
    # On the host, where the sums have a fixed order and so are the same on every rank.
    return borrowed_bank(
        cache.features.cpu(),
        cache.labels,
        counts,
        strength=stage.strength,
        text=text,
        pull=stage.text_pull,
        seed=seed,
    )


def _class_directions(context: Context, feature_dim: int) -> Tensor:
    recipe = context.recipe

    def directions() -> Tensor:
        embeddings = context.bank.class_embeddings
        if recipe.text.shuffle_classes:
            generator = torch.Generator().manual_seed(derive_seed(recipe.seed, "shuffled"))
            embeddings = embeddings[torch.randperm(len(embeddings), generator=generator)]
        turned = recipe.text.projection == "learned"
        return text_directions(
            embeddings, feature_dim, derive_seed(recipe.seed, "anchor") if turned else None
        )

    return context.processes.on_main(directions)
