"""Training all weights."""

from tdma_scale import register
from tdma_scale.methods.stages.kind import StageKind


@register.stage("all")
class Everything(StageKind):
    trains_backbone = True
