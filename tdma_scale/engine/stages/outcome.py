"""What a stage leaves, and how that is saved."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tdma_scale.inference.reader import Reader
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.folder import save_model, write_weights
from tdma_scale.model.novelty import Known
from tdma_scale.model.stored import CROSS_VALIDATION, TRAINING_STATE
from tdma_scale.probe.familiarity import familiar_sample, fit_known
from tdma_scale.probe.fitting import Probe
from tdma_scale.runs.checkpoints import Tensors


@dataclass(frozen=True)
class Outcome:
    model: Classifier
    state: Tensors  # the training state that goes with it
    steps: int = 0
    seconds: float | None = None  # of all attempts, for a stage that can resume
    probe: Probe | None = None
    features: Tensor | None = None  # of all training images, if the stage has them

    def known(self, reader: Reader) -> Known | None:
        """Every rank calls this, and the first gets it."""
        labels = reader.dataset.index("train").label.astype(np.int64)
        samples = familiar_sample(labels)
        if self.features is None:
            features = reader.scoring_features(self.model, "train", samples)
        else:
            features = self.features[torch.from_numpy(samples)]
        if not reader.processes.is_main or not features.isfinite().all():
            return None
        return fit_known(
            features, labels[samples], reader.dataset.origins("train").groups[samples].astype(np.int64)
        )

    def save(self, folder: Path) -> None:
        save_model(self.model, folder)
        write_weights(self.state, folder / TRAINING_STATE)
        if self.probe is not None:
            self.probe.answers.save(folder / CROSS_VALIDATION)
