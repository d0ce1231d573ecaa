# CLIP ViT-B/16 on CIFAR-100-LT for a GPU: a head pulled towards the text, then LoRA. Not run at full size.
base: finetune_steps.yaml
output: runs/cifar100_lt_clip
data: {root: data/cifar100_lt, download: cifar100}
model: {backbone: "open_clip:ViT-B-16-quickgelu:openai"}
text: {encoder: "ViT-B-16-quickgelu:openai", projection: identity}
stages:
  head: {weight_decay: 0.02, logit_adjustment: 1.0, text_pull: 2.0}
  lora:
    train: lora
    images: {crop: resized, min_area: 0.5, flip: true}
    epochs: 10
    min_steps: 100
    batch_size: 128
    optimizer: adamw
    lr: 1.0e-4
    backbone_lr: 2.0e-4
    weight_decay: 0.01
    warmup: 0.1
    clip_norm: 1.0
    batch_norm: frozen
    logit_adjustment: 1.1
