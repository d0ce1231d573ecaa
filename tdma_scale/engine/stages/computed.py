"""Stages that compute the head, without taking steps."""

import inspect
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from tdma_scale.engine.stages.start import Start
from tdma_scale.errors import UserError
from tdma_scale.inference.reader import Reader
from tdma_scale.model.heads import set_head
from tdma_scale.recipe.methods import StageMethods
from tdma_scale.runs.checkpoints import Tensors

IMAGES_AT_A_TIME = 1 << 16


def compute_head(methods: StageMethods, start: Start, reader: Reader, dtype: torch.dtype) -> Tensors:
    """Set the model's head, and return the training state that goes with it."""
    model, state = start.model, start.state
    asked = inspect.signature(methods.kind.compute).parameters
    if "log_prior" in asked and "log_prior" not in state:
        raise UserError(
            f"{methods.key} needs the prior of {methods.stage.start}. Start from a stage's whole folder."
        )

    def features() -> Iterator[tuple[Tensor, Tensor]]:
        labels = reader.dataset.index("train").label
        for samples in np.split(
            np.arange(len(labels)), range(IMAGES_AT_A_TIME, len(labels), IMAGES_AT_A_TIME)
        ):
            rows = reader.features(model, "train", f"{methods.name}: features", samples, dtype, None)
            yield rows.cpu(), torch.from_numpy(labels[samples]).long()

    offered = {
        "head": model.head,
        "class_counts": torch.tensor(model.config.train_counts, dtype=torch.float32),
        "log_prior": state.get("log_prior"),
        "features": features(),
    }
    weight, bias, *prior = methods.kind.compute(**{name: offered[name] for name in offered if name in asked})
    set_head(model.head, weight, bias)
    return state | {"log_prior": prior[0] if prior else torch.zeros(len(bias))}
