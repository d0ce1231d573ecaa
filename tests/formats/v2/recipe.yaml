output: run
report: false
log_every: 1
data: {root: dataset, image_size: 8, eval_split: train}
model: {backbone: convnet, options: {widths: [4], pools: 1}}
stages:
  representation: {epochs: 2, batch_size: 4}
  crt: {train: classifier, sampler: class_balanced, epochs: 3, batch_size: 4, optimizer: adamw, ema: 0.5}
