# LoRA adapters fine-tune a pretrained language model (model.name) on a text file (data.path).
defaults:
  - override /precision: bf16-pure
  - override /model: lora_lm
  - override /data: tokens
  - override /optimizer: adamw
  - override /scheduler: warmup

epochs: 1
model:
  rank: 16
data:
  context: 512
  batch_size: 8
optimizer:
  lr: 3e-4
  weight_decay: 0.0
trainer:
  cuda_graph: auto
  clip_norm: 1.0
callbacks:
  checkpoint:
    trainable_only: true
predict:
  keep: decisions
