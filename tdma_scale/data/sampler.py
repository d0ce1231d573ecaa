"""A registered sampler, as the sample plan takes it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.shards.sampling.plan import ClassShares


@dataclass(frozen=True)
class Sampler:
    name: str
    class_counts: Sequence[int]
    options: Mapping[str, Any] = field(default_factory=dict)

    def probabilities(self, progress: float) -> NDArray[np.float64]:
        """How often each class is drawn. `progress` is epoch / epochs, counted from 0."""
        counts = torch.tensor(self.class_counts, dtype=torch.float64)
        method = register.sampler.find(self.name, "sampler")
        given = method.build(self.options, class_counts=counts.clone(), progress=progress)
        weights = torch.as_tensor(given, dtype=torch.float64)
        if weights.shape == counts.shape:
            weights = weights.where(counts > 0, 0)  # a class without images cannot be drawn
        if weights.shape != counts.shape or not (weights.min() >= 0 and 0 < weights.sum() < torch.inf):
            raise UserError(
                f"The sampler {self.name} must give a finite weight of 0 or more for each of the "
                f"{len(counts)} classes, and not all 0."
            )
        return (weights / weights.sum()).numpy()

    def shares(self) -> ClassShares:
        self.probabilities(0)  # a faulty sampler is refused now, not at the first batch
        exact = self.name == "instance" and not register.sampler.methods["instance"].source
        return None if exact else self.probabilities
