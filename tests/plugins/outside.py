"""One plug-in of each kind, as a researcher would write them. Tests copy this file out of the checkout."""

import copy

import torch
from torch import nn
from torch.nn import functional

from tdma_scale import StageKind, register


@register.loss("centred")
class CentreLoss(nn.Module):
    """It has a parameter that it uses only in the stage's second half."""

    def __init__(self, class_counts, feature_dim, pull=0.1):
        super().__init__()
        self.centres, self.pull = nn.Parameter(torch.randn(len(class_counts), feature_dim)), pull

    def forward(self, logits, labels, features, progress):
        distances = (
            (features - self.centres[labels]).square().mean(1) if progress >= 0.5 else 0 * logits[:, 0]
        )
        return {
            "fit": functional.cross_entropy(logits, labels, reduction="none"),
            "pull": self.pull * distances,
        }


@register.loss("remembering")
class Remembering(nn.Module):
    """It keeps a running value, which differs by rank."""

    def __init__(self, class_counts):
        super().__init__()
        self.register_buffer("mean", torch.zeros(len(class_counts)))

    def forward(self, logits, labels):
        self.mean.lerp_(logits.detach().mean(0), 0.3)
        return functional.cross_entropy(logits + self.mean, labels, reduction="none")

    def final_head(self, weight, bias):
        return weight, bias + self.mean


@register.sampler("power")
def power(class_counts, progress, final=0.0):
    return class_counts ** (1 + progress * (final - 1))


@register.augmentation("axes")
def axes(class_counts, feature_dim, length=0.1):
    return length * torch.eye(feature_dim).expand(len(class_counts), -1, -1)


@register.augmentation("dropped")
class Dropped(nn.Module):
    def __init__(self, draws):
        super().__init__()
        self.draws = draws

    def forward(self, features, labels):
        return functional.dropout(features[:, None].expand(-1, self.draws, -1), 0.2)


@register.backbone("perceptron")
def perceptron(image_size, width=19):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * image_size**2, width), nn.Tanh())


register.optimizer("plain_rmsprop")(torch.optim.RMSprop)


@register.stage("biases")
class Biases(StageKind):
    trains_backbone = True

    def prepare(self, backbone, head):
        for name, parameter in backbone.named_parameters():
            parameter.requires_grad_(name.endswith("bias"))


@register.stage("halved")
class Halved(StageKind):
    needs_trained_head = True

    def compute(self, head):
        return head.weight / 2, head.bias


@register.hook("max_norm")
class MaxNorm:
    def __init__(self, limit=0.5):
        self.limit = limit

    def on_step_end(self, event):
        event.head.weight.copy_(event.head.weight.renorm(2, 0, self.limit))


@register.hook("doubling")
class Doubling:
    """It sets something that is no tensor."""

    def on_epoch_start(self, event):
        event.loss.pull *= 2


@register.hook("channels_last")
class ChannelsLast:
    def on_stage_start(self, event):
        def check(_layer, _inputs, output):
            assert output.is_contiguous(memory_format=torch.channels_last)

        next(
            layer for layer in event.backbone.modules() if isinstance(layer, nn.Conv2d)
        ).register_forward_hook(check)


@register.hook("thawing")
class Thawing(nn.Module):
    """It refers to the model, keeps a copy of a part, and freezes the backbone for the first epoch."""

    def __init__(self, model):
        super().__init__()
        self.model, self.teacher = model, copy.deepcopy(model.backbone)

    def on_epoch_start(self, event):
        self.model.backbone.requires_grad_(event.epoch > 0)


@register.loss("occasional")
class Occasional(nn.Module):
    """One of its terms comes up only with a rare class."""

    def forward(self, logits, labels):
        terms = {"fit": functional.cross_entropy(logits, labels, reduction="none")}
        return terms | {"rare": (labels == 3) * terms["fit"]} if (labels == 3).any() else terms
