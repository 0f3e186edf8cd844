# A CNN with BatchNorm learns odd from even on integer labels, and keeps its best epoch's weights.
defaults:
  - override /precision: bf16-pure
  - override /model: cnn
  - override /data: mnist_sample
  - override /loss: bce
  - override /optimizer: adam

device: auto
epochs: 5
model:
  num_classes: 1
data:
  batch_size: 64
  channels: 1
  parity: true
trainer:
  cuda_graph: auto
  metrics:
    accuracy: prectrain.models.accuracy
callbacks:
  best_weights:
    _target_: prectrain.callbacks.BestWeights
