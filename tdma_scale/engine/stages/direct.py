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
    processes = context.processes
    sums = torch.zeros(model.head.weight.shape, dtype=torch.float64)
    squared_norms = sums.new_zeros(())
    for _, batch, features in context.reader.outputs(
        model.backbone, model.config.preprocessing, "train", f"{name}: features", dtype=context.dtype
    ):
        features = features.cpu().double()
        sums.index_add_(0, batch.labels.cpu(), features)
        squared_norms += features.square().sum()
    counts = sums.new_tensor(context.train_counts)
    return nearest_class_mean(
        processes.all_reduce_on_host(sums), counts, processes.all_reduce_on_host(squared_norms)
    )
