"""TextManiA's Δ (Ye-Bin et al., 2023): what an attribute adds to the text of the image's own class."""

from torch import Tensor

from tdma_scale import register
from tdma_scale.text.bank import Bank


@register.augmentation("text")
def text(bank: Bank) -> Tensor:
    return bank.deltas
