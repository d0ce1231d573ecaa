"""Classes in proportion to the square root of their size (Mahajan et al., 2018)."""

from torch import Tensor

from tdma_scale import register


@register.sampler("square_root")
def square_root(class_counts: Tensor) -> Tensor:
    return class_counts.sqrt()
