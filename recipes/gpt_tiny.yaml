# A small transformer predicts the next byte of a text: data.path=FILE, or Python's language reference.
defaults:
  - override /precision: bf16-pure
  - override /model: gpt
  - override /data: text
  - override /loss: next_token
  - override /optimizer: adamw

epochs: 2
data:
  batch_size: 32
  context: ${model.context}
optimizer:
  lr: 2e-3
trainer:
  cuda_graph: auto
  clip_norm: 1.0
  metrics:
    accuracy: prectrain.models.accuracy
