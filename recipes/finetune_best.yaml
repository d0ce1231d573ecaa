# As finetune.yaml, but cross-validation chooses among two backbones, their layers and a tuned copy of the last.
base: finetune.yaml
output: runs/finetune_best
model:
  backbone: joined
  options:
    members:  # each may also have an image_size, and a view such as mirrored
      - {backbone: "open_clip:hf-hub:timm/ViT-B-16-SigLIP2", depths: [0.25, 0.5, 0.75, 1.0]}
      - {backbone: vit_small_patch14_dinov2.lvd142m, depths: [0.25, 0.5, 0.75, 1.0]}
stages:
  head: {train_options: {tuned_layers: 3}}
