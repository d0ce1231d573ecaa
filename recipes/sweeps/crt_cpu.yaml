# cRT on cached features against the published procedure, and the other second stages, on a small net.
recipe: cifar100_lt_small.yaml
seeds: [0, 1, 2, 3, 4, 5]
set:
  report: false
  stages.representation.augment: none
  stages.crt: {train: classifier, sampler: class_balanced, epochs: 10, batch_size: 128, lr: 0.1}
rows:
  published_crt: {set: {stages.crt.cache_features: false}}
  cached_crt: {}
  cached_crt_text: {set: {stages.crt.augment: text, text.sign: paper}}
  lws: {set: {stages.crt: {train: scales, epochs: 5}}}
  tau_norm: {set: {stages.crt.train: tau_norm}}
  class_means: {set: {stages.crt.train: class_means}}
