# As finetune_steps.yaml on a frozen CLIP, with each class's features pulled towards its text. Needs real class names.
base: finetune_steps.yaml
output: runs/finetune_clip
model: {backbone: "open_clip:ViT-B-32-quickgelu:openai"}
text: {encoder: clip, projection: identity}
stages:
  head: {weight_decay: 0.02, logit_adjustment: 1.0, text_pull: 2.0}
