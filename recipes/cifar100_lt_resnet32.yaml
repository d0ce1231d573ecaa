# The protocol that most CIFAR-100-LT papers share (Cui et al., 2019): ResNet-32, 200 epochs, cross-entropy.
output: runs/cifar100_lt_resnet32
data:
  root: data/cifar100_lt
  download: cifar100
  image_size: 32
  fit: crop
  images: {crop: padded, padding: 4, flip: true}
model: {backbone: resnet32}
checkpoint: {every_steps: 5000}
stages:
  representation:
    train: all
    epochs: 200
    batch_size: 128
    lr: 0.1
    weight_decay: 2.0e-4
    schedule: step
    milestones: [0.8, 0.8, 0.9, 0.9]  # two cuts of a hundred
    warmup: 0.025
