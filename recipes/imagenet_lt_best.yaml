# ImageNet-LT from scratch with what won on CIFAR-100-LT. It has not been run at full size.
base: imagenet_lt_crt.yaml
output: runs/imagenet_lt_best
data:
  images: {color_jitter: 0, trivial_augment: 1.0}
model: {flip_average: true}
stages:
  representation:
    epochs: 180
    optimizer: filter_muon
    nesterov: true
    warmup: 0.03
    logit_adjustment: 1.0
    text_anchor: 2.0
  crt: null
  finish:
    train: all
    images: {min_area: 0.35, trivial_augment: 0}
    epochs: 4
    batch_size: 512
    optimizer: filter_muon
    lr: 0.005
    nesterov: true
    warmup: 0.1
    logit_adjustment: 1.2
    text_anchor: 2.0
  blend:
    train: discriminant
