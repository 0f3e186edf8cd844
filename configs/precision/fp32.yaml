# All of the model in fp32: choosing this also drops a recipe's layer exceptions.
name: fp32
layers: {}
