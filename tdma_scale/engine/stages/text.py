"""A recipe's text settings, turned into what a stage uses. Only the first rank builds the bank."""

from functools import cached_property

import torch
from torch import Tensor

from tdma_scale.distributed.processes import Processes
from tdma_scale.engine.step.schedule import derive_seed
from tdma_scale.errors import UserError
from tdma_scale.model.augment import require_equal_widths
from tdma_scale.model.heads import text_directions
from tdma_scale.recipe.schema import NO_ENCODER, Recipe
from tdma_scale.runs.banks import recipe_bank
from tdma_scale.shards.format.manifest import ClassName
from tdma_scale.terminal import remarks
from tdma_scale.text.bank import Bank
from tdma_scale.text.class_texts import checked_class_texts, is_meaningful


class ClassTexts:
    def __init__(self, recipe: Recipe, classes: list[ClassName], processes: Processes) -> None:
        self._recipe, self._classes, self._processes = recipe, classes, processes
        self.settings = recipe.text

    def check(self, feature_dim: int) -> None:
        """Build the bank, so that a mistake in the text settings stops a run before its first step."""
        width = self._processes.on_main(lambda: self._own_bank.deltas.shape[2])
        if self.settings.projection == "identity":
            require_equal_widths(feature_dim, width)

    def bank(self) -> Bank:
        return self._processes.on_main(lambda: self._own_bank)

    def embeddings(self) -> Tensor | None:
        """Each class's text, with zeros for a code. None without an encoder, or if most names are codes."""

        def embeddings() -> Tensor | None:
            if self.settings.encoder == NO_ENCODER:
                return None
            try:
                checked_class_texts([name.text for name in self._classes])
            except UserError:
                remarks.print(
                    "The class names are not words, so they are not used. See --class-names of `shard`."
                )
                return None
            return self._embeddings() * torch.tensor([[is_meaningful(name.text)] for name in self._classes])

        return self._processes.on_main(embeddings)

    def directions(self, feature_dim: int) -> Tensor:
        """A unit vector for each class, in the features' space."""
        seed = derive_seed(self._recipe.seed, "anchor") if self.settings.projection == "learned" else None
        return self._processes.on_main(lambda: text_directions(self._embeddings(), feature_dim, seed))

    def _embeddings(self) -> Tensor:
        embeddings = self._own_bank.class_embeddings
        if not self.settings.shuffle_classes:
            return embeddings
        generator = torch.Generator().manual_seed(derive_seed(self._recipe.seed, "shuffled"))
        return embeddings[torch.randperm(len(embeddings), generator=generator)]

    @cached_property
    def _own_bank(self) -> Bank:
        return recipe_bank(self._recipe, self._classes)
