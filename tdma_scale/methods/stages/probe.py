"""A linear head in closed form, with its settings and its trust in the text chosen by cross-validation."""

from tdma_scale import register
from tdma_scale.methods.stages.kind import StageKind
from tdma_scale.probe.fitting import Examples, Probe, fit_probe


@register.stage("probe")
class CrossValidatedProbe(StageKind):
    new_head = True

    def compute(self, examples: Examples, seed: int) -> Probe:
        return fit_probe(examples, seed)
