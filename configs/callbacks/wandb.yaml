defaults: [default, _self_]

wandb:
  _target_: prectrain.callbacks.WeightsAndBiases
  folder: ${hydra:runtime.output_dir}
  every: 10
