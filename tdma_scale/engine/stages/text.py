"""A recipe's text settings, turned into what a stage uses. Only the first rank builds the bank."""

from functools import cached_property

import torch
from torch import Tensor

from tdma_scale.distributed.processes import Processes
from tdma_scale.engine.step.schedule import derive_seed
from tdma_scale.model.augment import require_equal_widths
from tdma_scale.model.heads import text_directions
from tdma_scale.recipe.schema import Recipe
from tdma_scale.runs.banks import recipe_bank
from tdma_scale.shards.format.manifest import ClassName
from tdma_scale.text.bank import Bank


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

    def directions(self, feature_dim: int) -> Tensor:
        """A unit vector for each class, in the features' space."""
        seed = self._recipe.seed

        def directions() -> Tensor:
            embeddings = self._own_bank.class_embeddings
            if self.settings.shuffle_classes:
                generator = torch.Generator().manual_seed(derive_seed(seed, "shuffled"))
                embeddings = embeddings[torch.randperm(len(embeddings), generator=generator)]
            turned = self.settings.projection == "learned"
            return text_directions(embeddings, feature_dim, derive_seed(seed, "anchor") if turned else None)

        return self._processes.on_main(directions)

    @cached_property
    def _own_bank(self) -> Bank:
        return recipe_bank(self._recipe, self._classes)
