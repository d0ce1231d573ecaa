"""What a hook is told."""

from dataclasses import dataclass

from torch import nn

MOMENTS = tuple(f"on_{span}_{edge}" for span in ("stage", "epoch", "step") for edge in ("start", "end"))


@dataclass(frozen=True)
class Event:
    stage: str
    step: int  # steps taken so far
    steps: int
    epoch: int  # counted from 0
    epochs: int
    is_main: bool  # hooks run on every rank
    model: nn.Module  # all that trains
    backbone: nn.Module  # an identity when features are cached
    head: nn.Module
    loss: nn.Module
