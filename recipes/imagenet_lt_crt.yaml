# The paper's ImageNet-LT protocol: ResNeXt-50 for 90 epochs, then cRT with text augmentation.
output: runs/imagenet_lt_crt
seed: 0
data:
  root: data/imagenet_lt
  image_size: 224
  fit: crop
  crop_fraction: 0.875
  eval_split: test
  workers: 8
  images: {crop: resized, flip: true, color_jitter: 0.4}
model: {backbone: resnext50_32x4d, pretrained: false}
text: {encoder: clip, templates: default, attributes: default, draws: 30}
checkpoint: {every_steps: 500}
stages:
  representation:
    train: all
    sampler: instance
    epochs: 90
    batch_size: 512
    lr: 0.2
    momentum: 0.9
    weight_decay: 5.0e-4
    schedule: cosine
    augment: none
  crt:
    train: classifier
    sampler: class_balanced
    epochs: 10
    batch_size: 512
    lr: 0.2
    momentum: 0.9
    weight_decay: 5.0e-4
    schedule: cosine
    augment: text
    cache_features: true  # false runs the backbone on every draw, as the published code does
