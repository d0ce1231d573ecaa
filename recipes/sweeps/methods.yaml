# The usual long-tail methods on one net, subset and budget. Each paper's figure is from its own protocol.
# Add stages.representation.augment=text to run them all with the text.
recipe: cifar100_lt_resnet32.yaml
seeds: [0, 1, 2]
columns: {f100: {data.imbalance_factor: 100}}
rows:
  cross_entropy:
    paper: {f100: [38.32]}
  focal:
    set: {stages.representation.loss: focal}
    paper: {f100: [38.41]}
  class_balanced:
    set: {stages.representation: {loss: class_balanced, loss_options: {beta: 0.9, gamma: 1.0, sigmoid: true}}}
    paper: {f100: [39.60]}
  ldam_drw:
    set: {stages.representation.loss: ldam}
    paper: {f100: [42.04]}
  logit_adjustment:
    set: {stages.representation.logit_adjustment: 1.0}
    paper: {f100: [43.89]}
  crt:
    set: {stages.second: {train: classifier, sampler: class_balanced, batch_size: 128}}
  lws:
    set: {stages.second: {train: scales, sampler: class_balanced, batch_size: 128}}
  mislas:
    set:
      stages.representation.mix: mixup
      stages.second: {train: mislas, loss: label_aware, sampler: class_balanced, batch_size: 128}
    paper: {f100: [47.0]}
  bcl:  # the paper also has two more views, AutoAugment and Cutout
    set: {stages.representation: {loss: balanced_contrastive, logit_adjustment: 1.0}}
    paper: {f100: [51.93]}
