"""What every kind of stage has in common."""

from torch import nn

from tdma_scale.model.heads import TrainedHead


class StageKind:
    """Says what trains and what it needs.

    A kind goes through the step loop, unless it has a method `compute`. That takes any of `head`,
    `class_counts`, `log_prior` and `features`, and returns the new head's weight and bias.
    """

    trains_backbone = False  # if not, its features may be cached
    new_head = False  # start from a new head, even if there is a trained one
    needs_trained_head = False

    @property
    def needs_trained_backbone(self) -> bool:
        return not self.trains_backbone

    @property
    def takes_steps(self) -> bool:
        return not hasattr(self, "compute")

    def prepare(self, backbone: nn.Module, head: TrainedHead) -> None:
        """Before the first step: freeze parameters, or add some."""

    def finish(self, backbone: nn.Module) -> None:
        """After the last step: give the backbone back the layers that it began with."""
