# The paper's Table 1 at its full protocol, with our controls. Each cell is 200 epochs of ResNet-18.
recipe: cifar100_lt.yaml
seeds: [0, 1, 2]
columns:
  f100: {data.imbalance_factor: 100}
  f50: {data.root: data/cifar100_lt_50, data.imbalance_factor: 50}
  f10: {data.root: data/cifar100_lt_10, data.imbalance_factor: 10}
rows:
  baseline:
    set: {stages.representation.augment: none}
    paper: {f100: [38.39, 71.11, 38.42, 3.00], f50: [43.33], f10: [59.29]}
  clip:
    paper: {f100: [40.65, 71.14, 40.28, 7.53], f50: [46.48], f10: [60.17]}
  bert:
    set: {text: {encoder: bert, projection: learned}}
    paper: {f100: [41.10, 70.22, 40.73, 9.41], f50: [47.17], f10: [60.67]}
  gpt2:
    set: {text: {encoder: gpt2, projection: learned}}
    paper: {f100: [41.20, 70.60, 40.61, 9.93], f50: [46.93], f10: [60.94]}
  cutmix:
    set: {stages.representation: {mix: cutmix, augment: none}}
    paper: {f100: [37.93, 72.02, 37.17, 0.90], f50: [43.34], f10: [59.30]}
  cutmix_text:
    set: {stages.representation.mix: cutmix}
    paper: {f100: [40.22, 72.37, 40.80, 3.90], f10: [61.30]}
  mixup:
    set: {stages.representation: {mix: mixup, augment: none}}
    paper: {f100: [36.75, 71.97, 33.62, 0.36], f50: [40.77], f10: [57.50]}
  mixup_text:
    set: {stages.representation.mix: mixup}
    paper: {f100: [38.40, 71.97, 36.77, 1.83], f50: [43.33], f10: [59.80]}
  manifold_mixup:
    set: {stages.representation: {mix: manifold_mixup, augment: none}}
    paper: {f100: [35.72, 72.97, 29.51, 0.70], f50: [40.51], f10: [55.26]}
  manifold_mixup_text:
    set: {stages.representation.mix: manifold_mixup}
    paper: {f100: [38.60], f50: [43.22], f10: [59.35]}
  # The authors' summed loss doubles the step. Twice the rate and half the decay do that with no text.
  doubled: {set: {stages.representation: {augment: none, lr: 0.4, weight_decay: 5.0e-5}}, columns: [f100]}
  noise: {set: {stages.representation.augment: noise}, columns: [f100]}
  direct: {set: {stages.representation.augment: direct}, columns: [f100]}
  shuffled: {set: {stages.representation.augment: shuffled}, columns: [f100]}
