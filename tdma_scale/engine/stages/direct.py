"""Stages that compute the head directly, without taking steps."""

import torch

from tdma_scale.engine.context import Context
from tdma_scale.engine.step.stepper import Tensors
from tdma_scale.errors import UserError
from tdma_scale.model.classifier import Classifier
from tdma_scale.model.heads import nearest_class_mean, set_head, tau_normalised


def compute_head(context: Context, name: str, model: Classifier, state: Tensors) -> Tensors:
    """Set the model's head, and return the training state that goes with it."""
    stage, head = context.recipe.stages[name], model.head
    remaining = torch.zeros(head.out_features)
    if stage.train == "tau_norm":
        set_head(head, *tau_normalised(head, stage.tau))
    elif stage.train == "class_means":
        set_head(head, *_class_means(context, name, model))
    elif "log_prior" in state:
        set_head(head, head.weight, head.bias - stage.tau * state["log_prior"])
        remaining = (1 - stage.tau) * state["log_prior"]
    else:
        raise UserError(f"stages.{name} needs the prior of {stage.start}. Start from a stage's whole folder.")
    return state | {"log_prior": remaining}


def _class_means(context: Context, name: str, model: Classifier) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.from_numpy(context.reader.dataset.index("train").label).long()
    samples = torch.arange(len(labels)).numpy()
    features = context.reader.features(model, "train", f"{name}: features", samples, context.dtype)
    features = features.cpu().double()
    sums = features.new_zeros(model.head.weight.shape).index_add_(0, labels, features)
    return nearest_class_mean(sums, sums.new_tensor(context.train_counts), features.square().sum())
