# finetune.yaml, then LoRA on the backbone: for a GPU, and for images unlike everyday photos.
base: finetune.yaml
output: runs/finetune_lora
stages:
  lora:
    train: lora  # `all` trains every weight: set backbone_lr to 1e-5 with it
    images: {crop: padded}  # shifted by a few pixels, and never mirrored
    epochs: 5
    min_steps: 100
    batch_size: null
    optimizer: adamw
    lr: 1.0e-4
    backbone_lr: 4.0e-4
    weight_decay: 0.01
    warmup: 0.1
    clip_norm: 1.0
    batch_norm: frozen
    logit_adjustment: 1.1
