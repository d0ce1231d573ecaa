"""What the stages of one run share."""

from dataclasses import asdict, dataclass
from functools import cached_property

import torch

from tdma_scale.data.pipeline import SMALL_SIDE
from tdma_scale.data.transforms import ImageAugment
from tdma_scale.distributed.processes import Processes
from tdma_scale.inference.reader import Reader
from tdma_scale.recipe.loading import stage_images
from tdma_scale.recipe.schema import Recipe
from tdma_scale.runs.banks import recipe_bank
from tdma_scale.runs.folder import RunFolder
from tdma_scale.runs.journal import Journal
from tdma_scale.text.bank import Bank


@dataclass(frozen=True)
class Context:
    recipe: Recipe
    processes: Processes
    dtype: torch.dtype
    reader: Reader
    eval_split: str | None
    folder: RunFolder
    journal: Journal

    @property
    def train_counts(self) -> list[int]:
        return self.reader.dataset.manifest.split("train").class_counts

    @cached_property
    def bank(self) -> Bank:
        return recipe_bank(self.recipe, self.reader.dataset.manifest.classes)

    @cached_property
    def image_augments(self) -> dict[str, ImageAugment]:
        """By stage."""
        tiny = self.reader.dataset.manifest.split("train").fits(min(SMALL_SIDE, self.recipe.data.image_size))
        augments = {}
        for stage in self.recipe.stages:
            images = asdict(stage_images(self.recipe, stage))
            if images["crop"] == "auto":
                images["crop"] = "padded" if tiny else "resized"
            augments[stage] = ImageAugment(**images)
        return augments
