"""Muon (Jordan et al., 2024) for convolutions' filters, and SGD for every other parameter.

As in cifar10-airbench, a layer's filters keep their norm and need no decay: a step only turns them. That
suits a net from scratch in which a BatchNorm follows each convolution.
"""

from collections.abc import Iterable
from typing import Any

import torch
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor

from tdma_scale import register
from tdma_scale.kernels.cpu.precision import multiplies_in_float32

_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 4


@register.optimizer("filter_muon")
class FilterMuon(torch.optim.SGD):
    """A step moves a layer's filters by about `turn` × the rate, as a share of their norm."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float,
        weight_decay: float,
        nesterov: bool = False,
        turn: float = 0.125,
        filter_momentum: float = 0.85,
    ) -> None:
        super().__init__(params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov)
        self.turn, self.filter_momentum = turn, filter_momentum

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for filters in group["params"]:
                if filters.ndim == 4 and filters.grad is not None:
                    self._turn(filters, filters.grad, self.turn * group["lr"])
                    filters.grad = None  # so that SGD passes it over
        super().step()

    def _turn(self, filters: Tensor, gradient: Tensor, share: float) -> None:
        if not (state := self.state[filters]):
            state["momentum_buffer"] = torch.zeros_like(filters)
        velocity = state["momentum_buffer"].mul_(self.filter_momentum).add_(gradient)
        # Channels last, as the trainer keeps them. The order of the columns does not change the result.
        ahead = gradient.add(velocity, alpha=self.filter_momentum).permute(0, 2, 3, 1)
        direction = orthogonalized(ahead.flatten(1))
        norm = filters.norm()
        size = share * norm / min(direction.shape) ** 0.5
        filters.addcmul_(direction.reshape(ahead.shape).permute(0, 3, 1, 2), -size)
        filters.mul_(norm / filters.norm().clamp_min(1e-30))


def orthogonalized(matrix: Tensor) -> Tensor:
    """Muon's Newton-Schulz iterations. In float32 they can run on the Gram matrix, which is smaller."""
    if not multiplies_in_float32(matrix):
        dtype = torch.bfloat16 if matrix.is_cuda else torch.float32
        direct: Tensor = zeropower_via_newtonschulz(matrix, _ITERATIONS, [_QUINTIC], dtype=dtype)
        return direct
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    unit = matrix / matrix.norm().clamp_min(1e-30)
    gram, factors = unit @ unit.T, []
    for iteration in range(1, _ITERATIONS + 1):
        factors.append(factor := torch.addmm(gram, gram, gram, beta=_QUINTIC[1], alpha=_QUINTIC[2]))
        factor.diagonal().add_(_QUINTIC[0])
        if iteration < _ITERATIONS:
            gram = factor @ gram @ factor
    product: Tensor = torch.linalg.multi_dot([*reversed(factors), unit])
    return product
