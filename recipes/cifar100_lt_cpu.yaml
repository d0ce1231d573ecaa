# CIFAR-100-LT from scratch in a few minutes on two cores: a five-layer net, then cRT with text.
output: runs/cifar100_lt_cpu
precision: fast
data:
  root: data/cifar100_lt
  download: cifar100
  image_size: 32
  fit: crop
  images: {crop: padded, padding: 3}
model:
  backbone: convnet
  options: {widths: [32, 64, 128, 256, 512]}
  flip_average: true
text: {encoder: clip, templates: ["a photo of a {}"]}
stages:
  representation:
    train: all
    sampler: instance
    epochs: 25
    batch_size: 128
    lr: 0.2
    nesterov: true
    weight_decay: 1.0e-3
    schedule: linear
    warmup: 0.1
    text_anchor: 2.0
    augment: none
  crt:
    train: classifier
    sampler: class_balanced
    epochs: 10
    batch_size: 128
    lr: 0.03
    text_anchor: 2.0
    augment: text
