"""Every image once an epoch."""

from torch import Tensor

from tdma_scale import register


@register.sampler("instance")
def instance(class_counts: Tensor) -> Tensor:
    return class_counts
