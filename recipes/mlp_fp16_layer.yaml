# An fp32 MLP whose first layer, a bare weight and bias, is stored in fp16.
defaults:
  - override /precision: fp32
  - override /model: mlp
  - override /data: mnist_sample
  - override /loss: cross_entropy
  - override /optimizer: adam

epochs: 8
precision:
  layers:
    weight: fp16-pure
    bias: fp16-pure
data:
  batch_size: 64
  channels: 1
trainer:
  cuda_graph: auto
  metrics:
    accuracy: prectrain.models.accuracy
