# CLIP ViT-B/16 on CIFAR-100-LT for a GPU: a head pulled towards the text, then LoRA. Not run at full size.
base: finetune_lora.yaml
output: runs/cifar100_lt_clip
data: {root: data/cifar100_lt, download: cifar100}
model: {backbone: "open_clip:ViT-B-16-quickgelu:openai"}
text: {encoder: "ViT-B-16-quickgelu:openai", projection: identity}
stages:
  head: {weight_decay: 0.02, logit_adjustment: 1.0, text_pull: 2.0}
  lora: {images: {crop: resized, min_area: 0.5, flip: true}, epochs: 10, batch_size: 128, backbone_lr: 2.0e-4}
