"""A linear head in closed form, with its settings and its trust in the text chosen by cross-validation."""

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.methods.stages.kind import StageKind
from tdma_scale.probe.fitting import Examples, Probe, fit_probe


@register.stage("probe")
class CrossValidatedProbe(StageKind):
    new_head = True

    def __init__(self, tuned_layers: int = 0, tune_below: float = 90.0) -> None:
        """Where the balanced accuracy is under `tune_below`, it also tries a backbone with layers tuned."""
        if not isinstance(tuned_layers, int) or tuned_layers < 0:
            raise UserError(f"A probe's tuned_layers is a whole number from 0, not {tuned_layers}.")
        self.tuned_layers, self.tune_below = tuned_layers, tune_below

    def compute(self, examples: Examples, seed: int) -> Probe:
        return fit_probe(examples, seed)
