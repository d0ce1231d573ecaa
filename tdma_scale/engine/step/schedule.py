"""A stage in numbers: its batch, how that is split, its steps and its rate."""

import hashlib
import math
import os
from dataclasses import dataclass

from tdma_scale.recipe.schema import Stage

REFERENCE_BATCH = 256  # the batch that lr is meant for, when the batch is fitted to the dataset


def derive_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@dataclass(frozen=True)
class Schedule:
    stage: Stage
    batch_size: int
    accumulation: int
    steps_per_epoch: int
    steps: int

    @classmethod
    def of(cls, stage: Stage, images: int, world: int, most_rows: int) -> "Schedule":
        fitted = min(max(16, 1 << round(math.log2(images) / 2)), REFERENCE_BATCH)
        batch_size = min(stage.batch_size or fitted, images)
        per_epoch = math.ceil(images / batch_size)
        steps = max(stage.epochs, math.ceil(stage.min_steps / per_epoch)) * per_epoch
        launcher = os.environ.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "")
        needed = math.ceil(batch_size / (world * (most_rows // 2 * 2)))
        accumulation = max(needed, int(launcher) if launcher.isdigit() else 1)
        return cls(stage, batch_size, accumulation, per_epoch, min(steps, stage.max_steps or steps))

    @property
    def epochs(self) -> int:
        return math.ceil(self.steps / self.steps_per_epoch)

    def rate_factor(self, step: int) -> float:
        """What the stage's rates are multiplied by at a step, counted from 0."""
        fitted = 1.0 if self.stage.batch_size else math.sqrt(self.batch_size / REFERENCE_BATCH)
        warmup = round(self.stage.warmup * self.steps)
        if step < warmup:
            return fitted * (step + 1) / warmup
        progress = (step - warmup) / (self.steps - warmup)
        cuts = sum(step >= round(milestone * self.steps) for milestone in self.stage.milestones)
        shapes = {
            "cosine": (1 + math.cos(math.pi * progress)) / 2,
            "linear": 1 - progress,
            "step": 0.1**cuts,
            "constant": 1.0,
        }
        return fitted * shapes[self.stage.schedule]
