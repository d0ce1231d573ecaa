"""Learnable weight scaling, LWS (Kang et al., 2020): one scale for each class of a frozen head."""

import torch
from torch import nn

from tdma_scale import register
from tdma_scale.methods.stages.kind import StageKind
from tdma_scale.model.heads import TrainedHead


@register.stage("scales")
class WeightScaling(StageKind):
    needs_trained_head = True

    def prepare(self, backbone: nn.Module, head: TrainedHead) -> None:
        head.requires_grad_(False)
        head.scales = nn.Parameter(torch.ones(len(head.bias)))
