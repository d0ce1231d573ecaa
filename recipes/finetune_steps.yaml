# A frozen DINOv2 and a head that is trained in steps, for trying losses, samplers and augmentations.
output: runs/finetune_steps
precision: fast
data:
  image_size: 224
  images: {crop: none, flip: false}  # so each image is encoded once
model: {backbone: vit_small_patch14_dinov2.lvd142m, pretrained: true}
text: {draws: 8}
stages:
  head:
    train: classifier
    sampler: instance
    epochs: 10
    min_steps: 800
    batch_size: null  # fitted to the dataset
    optimizer: adamw
    lr: 0.04
    weight_decay: 0.1
    standardize: true
    batch_norm: frozen
    logit_adjustment: 1.1
    augment: borrowed
    strength: 3.0
