"""From instance-balanced to class-balanced over the stage (Kang et al., 2020)."""

from torch import Tensor

from tdma_scale import register


@register.sampler("progressive")
def progressive(class_counts: Tensor, progress: float) -> Tensor:
    balanced = (class_counts > 0).double()
    return (1 - progress) * class_counts / class_counts.sum() + progress * balanced / balanced.sum()
