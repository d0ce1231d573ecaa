# cifar100_lt_best_cpu.yaml on a wider and deeper net, for a GPU. It has not been run at full size.
base: cifar100_lt_best_cpu.yaml
output: runs/cifar100_lt_best
data:
  images: {padding: 4}
model:
  options: {widths: [64, 128, 256, 512], residuals: [0, 1, 1]}
checkpoint: {every_steps: 5000}
stages:
  representation: {epochs: 300, lr: 0.3, weight_decay: 5.0e-4, warmup: 0.03, mix: cutmix}
  finish: {weight_decay: 5.0e-4}
