# torchvision's ResNet-18 learns a digit's value, class and parity from one integer target.
defaults:
  - override /precision: bf16-pure
  - override /model: resnet18
  - override /data: mnist_sample
  - override /loss: multitask
  - override /optimizer: adam
  - override /scheduler: cosine

epochs: 2
model:
  num_classes: 13
data:
  batch_size: 64
  channels: 3
trainer:
  cuda_graph: auto
  metrics:
    accuracy: prectrain.models.multitask.digit_accuracy
