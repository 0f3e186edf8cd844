# A pretrained encoder (model.name) learns the labels of a CSV or JSON Lines file (data.path).
defaults:
  - override /precision: bf16-amp
  - override /model: text_classifier
  - override /data: table
  - override /optimizer: adamw
  - override /scheduler: warmup

epochs: 3
data:
  batch_size: 16
optimizer:
  lr: 5e-5
trainer:
  cuda_graph: auto
  clip_norm: 1.0
  metrics:
    accuracy: prectrain.models.accuracy
