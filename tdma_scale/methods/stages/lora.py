"""Low-rank adapters on a backbone, through peft. They last for one stage and are then merged."""

import torch
from torch import nn

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.methods.stages.kind import StageKind
from tdma_scale.model.backbones.building import trial_pass
from tdma_scale.model.backbones.small_nets import WinogradConv2d
from tdma_scale.model.heads import TrainedHead


@register.stage("lora")
class LowRankAdaptation(StageKind):
    trains_backbone = needs_trained_backbone = True

    def __init__(self, lora_rank: int) -> None:
        self.rank = lora_rank

    def prepare(self, backbone: nn.Module, head: TrainedHead) -> None:
        add_lora(backbone, self.rank)

    def finish(self, backbone: nn.Module) -> None:
        merge_lora(backbone)


def add_lora(backbone: nn.Module, rank: int) -> None:
    """Adapt the linear and convolution layers, in place, and freeze all else. The output is unchanged."""
    from peft import LoraConfig, inject_adapter_in_model

    targets = _adaptable_layers(backbone)
    if not targets:
        raise UserError("This backbone has no layer that LoRA can adapt. Use train: all.")
    # As a pattern, since peft would take a list's names as endings that other layers may share.
    pattern = "|".join(name.replace(".", r"\.") for name in targets)
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=rank, target_modules=pattern), backbone)


def merge_lora(backbone: nn.Module) -> None:
    """Fold the adapters into the weights, in place, and leave the backbone as trainable as it began."""
    from peft.tuners.lora import LoraLayer

    for name, module in list(backbone.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            backbone.set_submodule(name, module.get_base_layer())
    del backbone.peft_config
    backbone.requires_grad_(True)


def _adaptable_layers(backbone: nn.Module) -> list[str]:
    """The plain layers that a pass calls. Some nets read a layer's weight instead, and would skip an adapter.

    A subclass may pad or standardise in its own way, and a grouped convolution's adapter cannot be merged.
    """
    plain = {
        module: name
        for name, module in backbone.named_modules()
        if type(module) is nn.Linear or (type(module) in (nn.Conv2d, WinogradConv2d) and module.groups == 1)
    }
    called: set[nn.Module] = set()
    hooks = [module.register_forward_pre_hook(lambda module, _: called.add(module)) for module in plain]
    try:
        with torch.no_grad():
            trial_pass(backbone)
    finally:
        for hook in hooks:
            hook.remove()
    return [name for module, name in plain.items() if module in called]
