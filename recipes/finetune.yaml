# The default for your own images: a frozen SigLIP 2, and a head that also learns from the class names.
# Run it with data.root=DATASET. Cross-validation decides how far the names count, so any will do.
output: runs/finetune
precision: fast
data:
  image_size: 224
  images: {crop: none, flip: false}
model: {backbone: "open_clip:hf-hub:timm/ViT-B-16-SigLIP2", pretrained: true}
text: {encoder: auto, templates: ["a photo of a {}"], attributes: none, projection: identity, draws: 8}
stages:
  head: {train: probe}
