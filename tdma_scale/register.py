"""Decorators that give a method a name for recipes: `@register.loss("focal")`. See docs/plugins.md.

Each lists what the trainer gives to a parameter of that name. A method's other parameters are its options.
"""

from tdma_scale.plugins.registry import Registry

loss = Registry("loss", "tdma_scale.methods.losses", "class_counts feature_dim smoothing backbone_experts")
sampler = Registry("sampler", "tdma_scale.methods.samplers", "class_counts progress")
augmentation = Registry(
    "augmentation",
    "tdma_scale.methods.augmentations",
    "class_counts feature_dim seed draws strength bank features labels text_pull text_directions",
)
backbone = Registry("backbone", "tdma_scale.model.backbones.small_nets", "image_size pretrained")
optimizer = Registry("optimizer", "tdma_scale.methods.optimizers", "params lr momentum nesterov weight_decay")
stage = Registry("stage", "tdma_scale.methods.stages", "lora_rank tau")
hook = Registry("hook", "tdma_scale.methods.hooks", "class_counts model")

REGISTRIES = (loss, sampler, augmentation, backbone, optimizer, stage, hook)
