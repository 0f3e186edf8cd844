# LeNet-5 on real digits, with weights, gradients and optimizer state all in bf16.
defaults:
  - override /precision: bf16-pure
  - override /model: lenet5
  - override /data: mnist_sample
  - override /loss: cross_entropy
  - override /optimizer: adam

epochs: 10
data:
  batch_size: 64
  channels: 1
optimizer:
  lr: 2e-3
trainer:
  cuda_graph: auto
  metrics:
    accuracy: prectrain.models.accuracy
