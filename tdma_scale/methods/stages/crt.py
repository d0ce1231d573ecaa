"""Classifier retraining, cRT (Kang et al., 2020): a new head on the frozen backbone."""

from tdma_scale import register
from tdma_scale.methods.stages.kind import StageKind


@register.stage("classifier")
class ClassifierRetraining(StageKind):
    new_head = True
