# A pretrained timm backbone (model.name) learns the classes of an image folder (data.root).
defaults:
  - override /precision: bf16-amp
  - override /model: timm
  - override /data: augmented_images
  - override /loss: cross_entropy
  - override /optimizer: adamw
  - override /scheduler: warmup

epochs: 5
data:
  batch_size: 32
optimizer:
  lr: 1e-3
trainer:
  cuda_graph: auto
  metrics:
    accuracy: prectrain.models.accuracy
