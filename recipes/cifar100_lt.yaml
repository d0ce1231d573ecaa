# The paper's CIFAR-100-LT protocol with CLIP: ResNet-18, 200 epochs, the authors' loss and sign of Δ.
output: runs/cifar100_lt
data:
  root: data/cifar100_lt
  download: cifar100
  image_size: 32
  fit: crop
  images: {crop: padded, padding: 4, flip: true, rotation: 15}
model: {backbone: resnet18_cifar}
text: {encoder: clip, templates: full, attributes: full, draws: 30, projection: identity, sign: authors}
checkpoint: {every_steps: 5000}
stages:
  representation:
    train: all
    sampler: instance
    epochs: 200
    batch_size: 100
    lr: 0.2
    momentum: 0.9
    nesterov: true
    weight_decay: 1.0e-4
    schedule: step
    milestones: [0.25, 0.5, 0.75]
    loss: softmax_bce
    augment: text
    combine: sum
