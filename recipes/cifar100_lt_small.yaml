# The paper's one-stage CIFAR-100-LT experiment, cut to about a minute of CPU. The CPU sweeps vary it.
output: runs/cifar100_lt_small
precision: fast
data:
  root: data/cifar100_lt
  download: cifar100
  image_size: 32
  fit: crop
  images: {crop: padded, padding: 2}
model:
  backbone: convnet
  options: {widths: [32, 64, 128, 256]}
text: {encoder: clip, draws: 30, projection: learned, sign: authors}
stages:
  representation:
    train: all
    sampler: instance
    epochs: 20
    batch_size: 128
    lr: 0.2
    nesterov: true
    weight_decay: 5.0e-4
    schedule: linear
    warmup: 0.1
    augment: text
