"""Every class equally often."""

from torch import Tensor

from tdma_scale import register


@register.sampler("class_balanced")
def class_balanced(class_counts: Tensor) -> Tensor:
    return (class_counts > 0).double()
