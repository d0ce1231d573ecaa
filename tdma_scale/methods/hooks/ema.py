"""Weight averaging: the stage ends at an exponential moving average of its steps' weights."""

import torch
from torch import Tensor, nn

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.methods.hooks.event import Event


@register.hook("ema")
class WeightAverage(nn.Module):
    def __init__(self, model: nn.Module, decay: float = 0.999) -> None:
        super().__init__()
        if not 0 <= decay < 1:
            raise UserError(f"The decay of ema must be at least 0 and below 1, not {decay}.")
        self.decay = decay
        # BatchNorm's statistics are averaged too, so that they fit the averaged weights.
        self.names = [
            name
            for name, tensor in model.state_dict(keep_vars=True).items()
            if tensor.requires_grad or (tensor.is_floating_point() and not isinstance(tensor, nn.Parameter))
        ]
        for number, tensor in enumerate(self._live(model)):
            self.register_buffer(f"average{number}", tensor.detach().clone())

    def on_step_end(self, event: Event) -> None:
        # Divided as in Adam, so that the untrained weights have no part in the average.
        share = (1 - self.decay) / (1 - self.decay**event.step)
        torch._foreach_lerp_(list(self.buffers()), self._live(event.model), share)

    def on_stage_end(self, event: Event) -> None:
        for tensor, average in zip(self._live(event.model), self.buffers(), strict=True):
            tensor.copy_(average)

    def _live(self, model: nn.Module) -> list[Tensor]:
        tensors = model.state_dict(keep_vars=True)
        return [tensors[name] for name in self.names]
