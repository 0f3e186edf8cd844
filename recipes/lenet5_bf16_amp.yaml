# LeNet-5 under bf16 autocast, with its first convolution left in fp32.
defaults:
  - lenet5_bf16
  - override /precision: bf16-amp

precision:
  layers:
    features.0: fp32
