# Is the paper's gain a larger step? The authors add the augmented loss to the clean one, which doubles it.
recipe: cifar100_lt.yaml
seeds: [0, 1, 2]
set: {report: false}
columns:
  resnet18: {}
  small:
    model: {backbone: convnet, options: {widths: [16, 32, 64, 128, 512], pools: 4}}
    stages.representation.epochs: 45
    text.templates: default
rows:
  baseline:
    set: {stages.representation.augment: none}
    paper: {resnet18: [38.39, 71.11, 38.42, 3.00]}
  clip:
    paper: {resnet18: [40.65, 71.14, 40.28, 7.53]}
  doubled: {set: {stages.representation: {augment: none, lr: 0.4, weight_decay: 5.0e-5}}}
  noise: {set: {stages.representation.augment: noise}, columns: [small]}
