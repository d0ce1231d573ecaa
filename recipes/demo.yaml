# The demo: long-tailed handwritten digits and a two-layer BERT. `tdma-scale demo` makes the data.
output: runs/demo
log_every: 10
data:
  root: runs/demo/data
  image_size: 32
  fit: crop
  images: {crop: padded, padding: 2, flip: false}
model:
  backbone: resnet10t
  options: {channels: [32, 48, 64, 128], stem_width: 16}
text:
  encoder: google/bert_uncased_L-2_H-128_A-2
  templates: ["a handwritten {}"]
  attributes: [thin, thick, slanted, tiny sized, large sized, faint, smudged, wide]
stages:
  representation: {train: all, sampler: instance, epochs: 30, batch_size: 32, lr: 0.05, warmup: 0.1}
  crt: {train: classifier, sampler: class_balanced, epochs: 10, batch_size: 32, lr: 0.05, augment: text}
