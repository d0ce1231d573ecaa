# Our most accurate CIFAR-100-LT recipe from scratch for a CPU: about 40 minutes on two cores without bf16.
output: runs/cifar100_lt_best_cpu
precision: fast
data:
  root: data/cifar100_lt
  download: cifar100
  image_size: 32
  fit: crop
  images: {crop: padded, padding: 3, trivial_augment: 1.0}
model:
  backbone: convnet
  options: {widths: [32, 64, 128, 256], residuals: [0, 0, 1], features: 512, activation: silu, experts: 3}
  flip_average: true
text: {encoder: clip, templates: default, attributes: [red colored]}  # the anchor needs no more
stages:
  representation:
    train: all
    epochs: 78
    batch_size: 256
    optimizer: filter_muon
    lr: 0.4
    nesterov: true
    weight_decay: 8.0e-4
    schedule: linear
    warmup: 0.07
    loss: experts
    logit_adjustment: 1.0
    text_anchor: 3.5  # a length of 2 for each expert
  finish:  # a few epochs on images as they will be met
    train: all
    images: {padding: 2, trivial_augment: 0}
    epochs: 4
    batch_size: 256
    optimizer: filter_muon
    lr: 0.03
    nesterov: true
    weight_decay: 8.0e-4
    schedule: linear
    warmup: 0.1
    loss: experts
    logit_adjustment: 1.2
    text_anchor: 3.5
  blend:
    train: discriminant
