"""A stage's optimizer."""

from typing import Any

import torch
from torch import nn

from tdma_scale.errors import UserError
from tdma_scale.recipe.methods import StageMethods
from tdma_scale.recipe.schema import Stage

FILTERS = (48, 10, 2, 2)  # the trial matrix as a convolution's weights


def build_optimizer(objective: nn.Module, methods: StageMethods, fused: bool) -> torch.optim.Optimizer:
    stage = methods.stage
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in objective.named_parameters():
        if parameter.requires_grad:
            own_rate = stage.backbone_lr if name.startswith("backbone.") else None
            # The published SGD protocols decay everything; the others' custom spares biases and norms.
            decays = stage.optimizer in ("sgd", "filter_muon") or parameter.ndim > 1
            settings = (stage.lr if own_rate is None else own_rate, stage.weight_decay * decays)
            groups.setdefault(settings, []).append(parameter)
    if not groups:
        raise UserError(f"{methods.key}: train: {stage.train} leaves no parameter to train.")
    listed = [
        {"params": group, "lr": lr, "peak_lr": lr, "weight_decay": decay}
        for (lr, decay), group in groups.items()
    ]
    return _create(listed, methods, fused)


def check_optimizer(methods: StageMethods, partitioned: bool) -> None:
    """Try the optimizer on a small matrix, so that one that cannot serve is refused before any work."""
    name, generator = methods.stage.optimizer, torch.Generator().manual_seed(0)
    weights, *gradients = torch.randn(4, 48, 40, generator=generator) * torch.logspace(-2, 1, 48)[:, None]

    def stepped(start: torch.Tensor, gradients: list[torch.Tensor]) -> torch.Tensor:
        parameter = nn.Parameter(start.clone())
        optimizer = _create([{"params": [parameter], "lr": 0.01}], methods, fused=False)
        for gradient in gradients:
            parameter.grad = gradient.clone()
            optimizer.step()
        return parameter.detach().flatten() - start.flatten()

    try:
        whole = stepped(weights, gradients)
    except Exception as error:
        raise UserError(f"{methods.key}.optimizer: {name} cannot take a step: {error}") from error
    if partitioned:
        try:
            part = stepped(weights.flatten()[:700], [gradient.flatten()[:700] for gradient in gradients])
            as_filters = stepped(weights.view(FILTERS), [gradient.view(FILTERS) for gradient in gradients])
            elementwise = all(
                torch.allclose(part, other[:700], rtol=1e-3, atol=1e-6) for other in (whole, as_filters)
            )
        except (RuntimeError, ValueError, IndexError):
            elementwise = False
        if not elementwise:
            raise UserError(
                f"{methods.key}.optimizer: {name} looks at whole layers, which ZeRO cuts into flat parts, so "
                "it would take other steps. Launch with DDP, or choose an optimizer such as sgd or adamw."
            )


def _create(groups: list[dict[str, Any]], methods: StageMethods, fused: bool) -> torch.optim.Optimizer:
    stage, method = methods.stage, methods.optimizer
    offered: dict[str, Any] = {"lr": stage.lr, "momentum": stage.momentum, "weight_decay": stage.weight_decay}
    if stage.nesterov or stage.optimizer == "sgd" or method.source:  # timm's others have their own default
        offered["nesterov"] = stage.nesterov
    betas = method.parameters["betas"].default if method.takes("betas") else None
    if isinstance(betas, tuple) and stage.momentum != Stage.momentum and not method.takes("momentum"):
        offered["betas"] = (stage.momentum, *betas[1:])
    if fused and stage.optimizer in ("sgd", "adamw"):
        offered["fused"] = True
    offered = {name: value for name, value in offered.items() if name not in stage.optimizer_options}
    optimizer: torch.optim.Optimizer = method.build(stage.optimizer_options, params=groups, **offered)
    return optimizer
