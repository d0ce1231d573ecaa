# The run that each variant repeats: 20 steps and then 15, with BatchNorm, odd widths and a padded last batch.
precision: fp32
compile: false
report: false
log_every: 1
data:
  image_size: 40
  eval_split: train
  workers: 2
  images: {crop: resized, min_area: 0.5, flip: true}
model:
  backbone: convnet
  options: {widths: [16, 32, 41], pools: 1}
text: {templates: ["a {}"], attributes: [red, large, small], draws: 5}
stages:
  representation: {epochs: 4, batch_size: 18, lr: 0.02, augment: text}
  crt: {train: classifier, sampler: class_balanced, epochs: 3, batch_size: 18, lr: 0.02, augment: text}
