"""What a loss says of the head that it has trained: the head to save, and the class prior that it holds."""

import inspect

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tdma_scale.inference.reader import Reader
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.heads import set_head
from tdma_scale.probe.familiarity import familiar_sample


def save_head(model: Classifier, weight: Tensor, bias: Tensor, criterion: nn.Module, reader: Reader) -> None:
    """Every rank calls this, since the loss may ask for some training images' features."""
    if callable(final_head := getattr(criterion, "final_head", None)):
        asked = {}
        if "features" in inspect.signature(final_head).parameters:
            samples = familiar_sample(reader.dataset.index("train").label.astype(np.int64))
            asked["features"] = reader.scoring_features(model, "train", samples)
        weight, bias = final_head(weight, bias, **asked)
    set_head(model.head, weight, bias)


def weighted_shares(drawn: NDArray[np.float64], criterion: nn.Module, progress: float) -> NDArray[np.float64]:
    """To weigh a class more in the loss is, on average, to draw it more often."""
    if not callable(weights_at := getattr(criterion, "class_weights_at", None)):
        return drawn
    weighted = drawn * weights_at(torch.tensor(progress)).detach().cpu().numpy()
    return np.asarray(weighted / weighted.sum())


def log_prior(shares: NDArray[np.float64]) -> Tensor:
    """How much more than an even share each class has, as a logarithm."""
    present = shares > 0
    # A class without images counts as a common one, so that no adjustment ever favours it.
    return torch.from_numpy(np.log(np.where(present, shares, shares.max()) * present.sum())).float()
