# methods.yaml on a small net for 20 epochs. The papers' figures are for ResNet-32 and 200.
base: methods.yaml
recipe: cifar100_lt_small.yaml
set: {report: false, stages.representation.augment: none}
